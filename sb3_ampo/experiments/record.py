"""What ``train`` was asked for, as it keeps it in a run's folder."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sb3_ampo.common.saving import saved_fields
from sb3_ampo.experiments.agents import OUR_ALGORITHMS
from sb3_ampo.experiments.checkpoints import MODEL_FILE, read_progress
from sb3_ampo.experiments.files import reading, write_text
from sb3_ampo.migration import upgrade_record
from sb3_ampo.parsing import choice, integer

RECORD_FILE = "run.json"
RECORD_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Record:
    """:param save_freq: steps between checkpoints; 0 for none, and None for a pace that suits the run"""

    env: str
    algorithm: str
    options: dict[str, Any]
    timesteps: int
    seed: int | None = None
    eval_episodes: int = 10
    save_freq: int | None = None

    def write(self, folder: Path) -> None:
        write_text(folder / RECORD_FILE, json.dumps({"format_version": RECORD_FORMAT_VERSION} | asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path, remedy = folder / RECORD_FILE, "restore it from a copy"
        if not path.exists():
            raise ValueError(f"{folder} holds no run of `sb3-ampo train`: it has no {RECORD_FILE}")
        with reading(path, remedy):
            saved = json.loads(path.read_bytes())
            version = integer("format_version", saved.pop("format_version"))
        if version > RECORD_FORMAT_VERSION:
            raise ValueError(f"{path} has format {version}, newer than {RECORD_FORMAT_VERSION}: upgrade sb3-ampo")
        model = folder / MODEL_FILE
        saved = upgrade_record(saved, version, lambda: (algorithm_of(model), saved_fields(model)))
        with reading(path, remedy):
            return cls(**saved)._checked()

    def _checked(self) -> "Record":
        if not (isinstance(self.env, str) and isinstance(self.options, dict)):
            raise TypeError("A field has the wrong form")
        return replace(
            self,
            algorithm=choice("algorithm", self.algorithm, OUR_ALGORITHMS),
            timesteps=integer("timesteps", self.timesteps),
            seed=None if self.seed is None else integer("seed", self.seed, 0),
            eval_episodes=integer("eval_episodes", self.eval_episodes, 0),
            save_freq=None if self.save_freq is None else integer("save_freq", self.save_freq, 0),
        )


def algorithm_of(path: Path) -> str:
    """The name that commands give to the agent in a saved model."""
    read_progress(path)  # for its check of the whole file
    algorithm = {name: key for key, name in OUR_ALGORITHMS.items()}.get(saved_fields(path).get("algorithm", ""))
    if algorithm is None:
        raise ValueError(f"{path} is not a model of AMPO, MDPO or NPGLogLinear")
    return algorithm

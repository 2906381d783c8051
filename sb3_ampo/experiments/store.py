"""Finished runs on disk: one JSON file and one TensorBoard folder each."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sb3_ampo.common.saving import atomic_path
from sb3_ampo.experiments.runs import Outcome, Run

RESULT_FORMAT_VERSION = 1


def slug(text: str) -> str:
    """Any text as one harmless path component."""
    return re.sub(r"[^A-Za-z0-9=+-]+", "_", text).strip("_-")[:80] or "_"


class RunStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def read(self, run: Run) -> dict[str, Any] | None:
        """The stored result of exactly this run, if there is one."""
        path = self._path(run, "json")
        if not path.exists():
            return None
        try:
            result = json.loads(path.read_bytes())
            version = result["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged; delete it to repeat that run") from error
        if version > RESULT_FORMAT_VERSION:
            raise ValueError(f"{path} has format {version}, newer than {RESULT_FORMAT_VERSION}: upgrade sb3-ampo")
        return result

    def write(self, outcome: Outcome, label: str) -> Path:
        """Store a result, or the traceback of a failure, and return where."""
        run = outcome.run
        if outcome.error is not None:
            write_text(self._path(run, "error.txt"), outcome.error)
            return self._path(run, "error.txt")
        logs = self.folder / "tensorboard" / slug(run.env) / slug(label) / f"seed{run.seed}-{run.key}"
        for name, content in outcome.tensorboard.items():
            with atomic_path(logs / Path(name).name) as temporary:
                temporary.write_bytes(content)
        # Last, because this file is what marks the run as finished.
        record = {"format_version": RESULT_FORMAT_VERSION, "settings": asdict(run)} | outcome.result
        write_text(self._path(run, "json"), json.dumps(record))
        self._path(run, "error.txt").unlink(missing_ok=True)
        return self._path(run, "json")

    def _path(self, run: Run, suffix: str) -> Path:
        return self.folder / "runs" / f"{slug(run.env)}-{run.algorithm}-seed{run.seed}-{run.key}.{suffix}"


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")

"""A saved model with what it needs to act as it did in training: its env, the env's options and its statistics."""

import pickle
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_ampo.common.saving import find_model, saved_fields
from sb3_ampo.experiments.agents import algorithm_class
from sb3_ampo.experiments.checkpoints import BEST_FILE, MODEL_FILE, STATISTICS_FILE, read_statistics
from sb3_ampo.experiments.envs import ENV_OPTIONS, make_env
from sb3_ampo.experiments.files import reading
from sb3_ampo.experiments.options import clean_keys, parse_options, plain
from sb3_ampo.experiments.record import RECORD_FILE, Record, algorithm_of
from sb3_ampo.parsing import flag

_NORMALIZATION_OPTIONS = ("norm_obs", "clip_obs", "epsilon", "norm_obs_keys")


@dataclass
class SavedAgent:
    """:param options: the env's, with ``normalize`` as the statistics were made"""

    path: Path
    algorithm: str
    env_id: str
    options: dict[str, Any]
    changes: dict[str, Any]
    statistics: VecNormalize | None

    @classmethod
    def find(cls, arguments: Namespace) -> "SavedAgent":
        """From the ``model``, ``--env``, ``--statistics`` and ``name=value`` of a command."""
        path = _model_file(arguments.model)
        algorithm, (env_id, options, beside) = algorithm_of(path), _as_trained(path)
        if not (env_id := arguments.env or env_id):
            raise ValueError(f"{path} was not written by `sb3-ampo train` or by the Zoo, so pass --env")
        given = clean_keys(parse_options(arguments.options))
        options = {name: value for name, value in (options | given).items() if name in ENV_OPTIONS} | {"n_envs": 1}
        statistics = _statistics(path, options.get("normalize"), arguments.statistics, beside)
        options["normalize"] = statistics is not None and {name: getattr(statistics, name) for name in _NORMALIZATION_OPTIONS}
        changes = {name: value for name, value in given.items() if name not in ENV_OPTIONS}
        return cls(path, algorithm, env_id, options, changes, statistics)

    def make_env(self, seed: int | None) -> VecEnv:
        """With the statistics frozen, under or over the frame stack as they were in training."""
        env = make_env(self.env_id, self.options, seed)
        if self.statistics is None:
            return env
        normalizer = env if isinstance(env, VecNormalize) else cast(VecFrameStack, env).venv
        if normalizer is not env and self.statistics.observation_space != normalizer.observation_space:
            env.close()
            stacked = make_env(self.env_id, self.options | {"normalize": False}, seed)
            env = normalizer = VecNormalize(stacked, **self.options["normalize"])
        if self.statistics.observation_space != normalizer.observation_space:
            env.close()
            raise ValueError(
                f"The statistics are for observations of {self.statistics.observation_space}, which {self.env_id} "
                "does not give. Pass the frame_stack, env_wrapper and env_kwargs that the model was trained with"
            )
        vars(normalizer).update(training=False, obs_rms=self.statistics.obs_rms)
        return env

    def load(self, env: VecEnv, seed: int | None) -> Any:
        return algorithm_class(self.algorithm).load(self.path, env, seed=seed, **self.changes)


def _model_file(given: Path) -> Path:
    if not given.is_dir():
        return cast(Path, find_model(given))
    config = _zoo_config(given)
    return given / (MODEL_FILE if config is None else f"{config.parent.name}.zip")


def _zoo_config(folder: Path) -> Path | None:
    """The Zoo keeps a run's settings in a folder with the env's name, beside a model of that name."""
    configs = (path.with_name("config.yml") for path in folder.glob("*/args.yml"))
    return next((path for path in configs if path.exists() and folder.resolve().name.startswith(path.parent.name)), None)


def _as_trained(path: Path) -> tuple[str | None, dict[str, Any], Path | None]:
    """The env's id and options, and for a run of the Zoo the file of its statistics."""
    if path.name in (MODEL_FILE, BEST_FILE) and path.with_name(RECORD_FILE).exists():
        record = Record.read(path.parent)
        return record.env, record.options, None
    if (config := _zoo_config(path.parent)) is None:
        return None, {}, None
    # The Zoo writes Python objects into these. They are trusted as far as the model beside them, which is a pickle.
    with reading(config.parent, "restore it from a copy"):
        options, flags = (dict(yaml.unsafe_load(file.read_bytes())) for file in (config, config.with_name("args.yml")))
    if options.get("vec_env_wrapper"):
        raise ValueError(f"{config} names a vec_env_wrapper, which only the Zoo applies: use `sb3-ampo zoo enjoy`")
    options |= {"env_kwargs": flags["env_kwargs"] or options.get("env_kwargs"), "normalize": plain(options.get("normalize"))}
    return ":".join([*flags["gym_packages"][-1:], flags["env"]]), options, config.with_name(STATISTICS_FILE)


def _statistics(path: Path, normalize: Any, given: Path | None, beside: Path | None) -> VecNormalize | None:
    """Those that scale observations, if the model has any. Rewards are always reported in the env's own unit."""
    needed = saved_fields(path).get("_trained_normalized")
    if needed is None and normalize is None:  # the model does not say, so statistics beside it are taken to be its own
        normalize = path.with_name(STATISTICS_FILE).exists() or None
    wanted = None if normalize is None else isinstance(normalize, dict) or flag("normalize", normalize)
    if wanted is False and (needed or given):
        raise ValueError(f"{path} acts on observations that VecNormalize has scaled, so normalize cannot be false")
    if not (needed or wanted or given):
        return None
    try:
        statistics = read_statistics(path) if (file := given or beside) is None else _read_pickled(file)
    except FileNotFoundError as error:
        raise ValueError(
            f"{path} needs the statistics of VecNormalize, and {error.filename} is missing. "
            "Pass the file that VecNormalize.save wrote as --statistics"
        ) from error
    if needed and not statistics.norm_obs:
        raise ValueError(f"{path} was trained on normalised observations, but these statistics are for rewards alone")
    return statistics if statistics.norm_obs else None


def _read_pickled(file: Path) -> VecNormalize:
    with reading(file, "pass the file that VecNormalize.save wrote", "holds no statistics"):
        if not isinstance(statistics := pickle.loads(file.read_bytes()), VecNormalize):
            raise TypeError(type(statistics))
        return statistics

"""Our agents in the RL Zoo: their registration, their configs and their search spaces."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ampo.experiments.agents import OUR_ALGORITHMS, algorithm_class, zoo_config_path
from sb3_ampo.extras import require
from sb3_ampo.parsing import choice

if TYPE_CHECKING:
    from optuna import Trial


def register_algorithms() -> None:
    """Add ``ampo``, ``mdpo`` and ``npg`` to the Zoo. Call it before the Zoo's script parses its arguments.

    It imports ``rl_zoo3``, which replaces Gymnasium's ``TimeLimit`` for the whole process.
    """
    algorithms, tuning = require("rl_zoo3.utils", "zoo").ALGOS, require("rl_zoo3.hyperparams_opt", "zoo")
    for name in OUR_ALGORITHMS:
        space = _linear_space if name == "npg" else _neural_space
        algorithms[name] = algorithm_class(name)
        tuning.HYPERPARAMS_SAMPLER[name] = partial(_sample, space)
        tuning.HYPERPARAMS_CONVERTER[name] = partial(_convert, space)


def config_path(algorithm: str) -> Path:
    """Our config file for an algorithm, to pass as the Zoo's ``--conf-file``."""
    return zoo_config_path(choice("algorithm", algorithm, OUR_ALGORITHMS))


def _sample(space: Callable[["Trial"], dict[str, Any]], trial: "Trial", *_env_facts: Any) -> dict[str, Any]:
    return space(trial)


def _convert(space: Callable[["Trial"], dict[str, Any]], parameters: dict[str, Any]) -> dict[str, Any]:
    """A stored trial's parameters as constructor arguments, by replaying them through the search space."""
    return space(require("optuna", "zoo").trial.FixedTrial(parameters))


def _shared_space(trial: "Trial") -> dict[str, Any]:
    return {
        "gamma": 1 - trial.suggest_float("one_minus_gamma", 0.001, 0.05, log=True),
        "gae_lambda": 1 - trial.suggest_float("one_minus_gae_lambda", 0.01, 0.5, log=True),
        "n_steps": 2 ** trial.suggest_int("log2_n_steps", 6, 11),
        "step_size": f"divergence:{trial.suggest_float('divergence', 0.002, 0.2, log=True):.4g}",
    }


def _neural_space(trial: "Trial") -> dict[str, Any]:
    # No policy_kwargs: the Zoo would replace the config's with them, not merge the two.
    return _shared_space(trial) | {
        "learning_rate": trial.suggest_float("learning_rate", 5e-4, 1e-2, log=True),
        "batch_size": 2 ** trial.suggest_int("log2_batch_size", 6, 9),
        "n_epochs": trial.suggest_int("n_epochs", 2, 16, log=True),
        "score_decay": trial.suggest_float("score_decay", 0.002, 0.15, log=True),
    }


def _linear_space(trial: "Trial") -> dict[str, Any]:
    return _shared_space(trial) | {
        "oracle": trial.suggest_categorical("oracle", ["least_squares", "lstd"]),
        "ridge": trial.suggest_float("ridge", 1e-6, 1e-2, log=True),
    }

"""Our agents in the RL Zoo: their registration, their configs and their search spaces."""

from pathlib import Path

from sb3_ampo.experiments.agents import OUR_ALGORITHMS, zoo_config_path
from sb3_ampo.extras import require
from sb3_ampo.parsing import choice


def register_algorithms() -> None:
    """Add ``ampo``, ``mdpo`` and ``npg`` to the Zoo. Call it before the Zoo's script parses its arguments.

    The Zoo's ``train`` and ``enjoy`` then find our configs, and give our agents their action masks and nested observations.
    It imports ``rl_zoo3``, which replaces Gymnasium's ``TimeLimit`` for the whole process.
    """
    require("rl_zoo3", "zoo")
    from sb3_ampo.zoo import envs, manager, playback  # these import the Zoo

    for part in (envs, manager, playback):
        part.register()


def config_path(algorithm: str) -> Path:
    """Our config file for an algorithm, which the Zoo uses unless it is given ``--conf-file``."""
    return zoo_config_path(choice("algorithm", algorithm, OUR_ALGORITHMS))

"""``sb3-ampo evaluate``."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np

from sb3_ampo.common.saving import find_model
from sb3_ampo.experiments.agents import algorithm_class
from sb3_ampo.experiments.checkpoints import BEST_FILE, MODEL_FILE, STATISTICS_FILE, read_statistics
from sb3_ampo.experiments.envs import ENV_OPTIONS, make_env
from sb3_ampo.experiments.evaluation import Episodes, play
from sb3_ampo.experiments.options import clean_keys, count, parse_options
from sb3_ampo.experiments.record import RECORD_FILE, Record, algorithm_of

__all__ = ["MODEL_FILE", "RECORD_FILE", "STATISTICS_FILE", "print_episodes", "print_returns", "run"]


def run(arguments: Namespace) -> int:
    path = arguments.model / MODEL_FILE if arguments.model.is_dir() else cast(Path, find_model(arguments.model))
    episodes = count("--episodes", arguments.episodes)
    seed = None if arguments.seed is None else count("--seed", arguments.seed, 0, 2**31)
    algorithm = algorithm_of(path)
    from_train = path.name in (MODEL_FILE, BEST_FILE) and path.with_name(RECORD_FILE).exists()
    record = Record.read(path.parent) if from_train else None
    if not (env_id := arguments.env or (record and record.env)):
        raise ValueError(f"{path} was not written by `sb3-ampo train`, so pass --env")
    changes = clean_keys(parse_options(arguments.options))
    options = (record.options if record else {}) | changes

    agent_changes: dict[str, Any] = {name: value for name, value in changes.items() if name not in ENV_OPTIONS}
    with closing(make_env(env_id, options | {"n_envs": 1}, seed)) as env:  # to check its spaces
        model = algorithm_class(algorithm).load(path, env, seed=seed, **agent_changes)
    statistics = None if model.get_vec_normalize_env() is None else read_statistics(path)
    greedy = not arguments.sampled
    print_episodes(play(model, env_id, options, statistics, n_episodes=episodes, seed=seed, greedy=greedy), greedy)
    return 0


def print_episodes(episodes: Episodes, greedy: bool) -> None:
    print_returns(episodes.returns, greedy)
    if any(episodes.cut):
        print(f"{sum(episodes.cut)} of them did not end and were cut, so this is only the return up to the cut.")
    if episodes.reports_success:
        print(f"Success rate: {np.mean(episodes.successes):.0%}")


def print_returns(returns: list[float], greedy: bool) -> None:
    mode = "Greedy" if greedy else "Sampled"
    print(f"{mode} return over {len(returns)} episodes: {np.mean(returns):.2f} +/- {np.std(returns):.2f}")

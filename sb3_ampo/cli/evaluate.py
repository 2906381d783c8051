"""``sb3-ampo evaluate``."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo.common.saving import saved_fields
from sb3_ampo.experiments.agents import OUR_ALGORITHMS, algorithm_class
from sb3_ampo.experiments.envs import ENV_OPTIONS, make_env
from sb3_ampo.experiments.evaluation import evaluate
from sb3_ampo.experiments.options import clean_keys, parse_options
from sb3_ampo.parsing import integer

MODEL_FILE = "model.zip"
RECORD_FILE = "run.json"
STATISTICS_FILE = "vecnormalize.pkl"


def run(arguments: Namespace) -> int:
    path: Path = arguments.model / MODEL_FILE if arguments.model.is_dir() else arguments.model
    episodes = integer("--episodes", arguments.episodes)
    seed = None if arguments.seed is None else integer("--seed", arguments.seed, 0, 2**31)
    algorithm = {name: key for key, name in OUR_ALGORITHMS.items()}.get(saved_fields(path).get("algorithm", ""))
    if algorithm is None:
        raise ValueError(f"{path} is not a model of AMPO, MDPO or NPGLogLinear")
    from_train = path.name == MODEL_FILE and path.with_name(RECORD_FILE).exists()
    record = json.loads(path.with_name(RECORD_FILE).read_bytes()) if from_train else {}
    env_id = arguments.env or record.get("env")
    if env_id is None:
        raise ValueError(f"{path} was not written by `sb3-ampo train`, so pass --env")
    changes = clean_keys(parse_options(arguments.options))
    options = record.get("options", {}) | changes

    env = make_env(env_id, options | {"n_envs": 1}, seed)
    agent_changes: dict[str, Any] = {name: value for name, value in changes.items() if name not in ENV_OPTIONS}
    model = algorithm_class(algorithm).load(path, env, seed=seed, **agent_changes)  # with the env, to check its spaces
    env.close()
    statistics: VecNormalize | None = load_from_pkl(path.with_name(STATISTICS_FILE)) if options.get("normalize") else None
    greedy = not arguments.sampled
    print_returns(evaluate(model, env_id, options, statistics, n_episodes=episodes, seed=seed, greedy=greedy), greedy)
    return 0


def print_returns(returns: list[float], greedy: bool) -> None:
    mode = "Greedy" if greedy else "Sampled"
    print(f"{mode} return over {len(returns)} episodes: {np.mean(returns):.2f} +/- {np.std(returns):.2f}")

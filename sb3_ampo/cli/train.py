"""``sb3-ampo train``."""

import json
import shlex
import sys
from argparse import Namespace
from itertools import count
from pathlib import Path

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from sb3_ampo.cli.evaluate import MODEL_FILE, RECORD_FILE, STATISTICS_FILE, print_returns
from sb3_ampo.cli.main import INTERRUPTED
from sb3_ampo.common.saving import FORMAT_VERSION, atomic_path
from sb3_ampo.experiments.agents import OUR_ALGORITHMS, make_agent
from sb3_ampo.experiments.envs import canonical_id, make_env
from sb3_ampo.experiments.evaluation import evaluate
from sb3_ampo.experiments.options import clean_keys, parse_options
from sb3_ampo.experiments.plan import Agent
from sb3_ampo.experiments.store import slug, write_text
from sb3_ampo.parsing import choice, integer


def run(arguments: Namespace) -> int:
    algorithm, env_id = choice("--algo", arguments.algo, OUR_ALGORITHMS), canonical_id(arguments.env)
    config = choice("--config", arguments.config, ("defaults", "zoo"))
    options = Agent(algorithm, algorithm, config, clean_keys(parse_options(arguments.options))).options_for(env_id)
    timesteps, episodes = integer("--timesteps", arguments.timesteps), integer("--eval-episodes", arguments.eval_episodes, 0)
    seed = None if arguments.seed is None else integer("--seed", arguments.seed, 0, 2**31)
    folder = arguments.out or next(p for n in count(1) if not (p := Path("runs", f"{algorithm}-{slug(env_id)}-{n}")).exists())
    if (folder / MODEL_FILE).exists():
        raise ValueError(f"{folder} already holds a model; choose another --out")

    env = make_env(env_id, options, seed)
    model = make_agent(algorithm, env, options, seed=seed, tensorboard_log=str(folder / "tensorboard"))
    record = {"format_version": FORMAT_VERSION, "env": env_id, "options": options, "seed": seed}
    write_text(folder / RECORD_FILE, json.dumps(record, indent=1))
    try:
        # More threads only slow a small network down; a convolutional one keeps torch's default.
        convolutional = any(isinstance(module, th.nn.Conv2d) for module in model.policy.modules())
        with threadpool_limits(None if convolutional else 1):
            model.learn(timesteps, progress_bar=True)
    except KeyboardInterrupt:
        print(f"\nInterrupted after {model.num_timesteps:,} steps.", file=sys.stderr)
        return INTERRUPTED
    finally:
        _save(model, folder)
        env.close()
    if episodes:
        statistics = model.get_vec_normalize_env()
        print_returns(evaluate(model, env_id, options, statistics, n_episodes=episodes, seed=seed, greedy=True), greedy=True)
    return 0


def _save(model: BaseAlgorithm, folder: Path) -> None:
    if (statistics := model.get_vec_normalize_env()) is not None:
        with atomic_path(folder / STATISTICS_FILE) as temporary:
            statistics.save(str(temporary))
    model.save(folder / MODEL_FILE)
    print(f"Model: {folder / MODEL_FILE}")
    print(f"TensorBoard log: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")

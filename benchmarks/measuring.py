"""What the scripts share for timing agents and writing tables."""

import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from benchmarks import RESULTS
from sb3_ampo.experiments.agents import make_agent
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.files import write_text
from sb3_ampo.experiments.plan import Agent
from sb3_ampo.experiments.report import markdown_table


def use_one_thread() -> None:
    th.set_num_threads(1)
    threadpool_limits(1)


def seconds_per_step(model: BaseAlgorithm, n_steps: int) -> float:
    """In CPU time, which other programs disturb less than they do the clock."""
    before, start = model.num_timesteps, time.process_time()
    model.learn(n_steps, reset_num_timesteps=False)
    return (time.process_time() - start) / (model.num_timesteps - before)


def build_agent(env: str, text: str) -> BaseAlgorithm:
    """From an agent as a plan names it, such as ``ppo n_envs=8``."""
    agent = Agent.parse(text, "defaults")
    options = agent.options_for(env)
    return make_agent(agent.algorithm, make_env(env, options, 0), options, seed=0, device="cpu")


def time_in_turns(models: dict[str, BaseAlgorithm], n_rounds: int, round_steps: int) -> dict[str, np.ndarray]:
    """Each model's seconds per step in each round. They take turns in one process, so a noisy machine slows all alike."""
    rounds = np.array([[seconds_per_step(model, round_steps) for model in models.values()] for _ in range(n_rounds)])
    return dict(zip(models, rounds.T, strict=True))


def quartiles(ratios: np.ndarray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ratios, [50, 25, 75]))


def race(models: dict[str, BaseAlgorithm], peers: list[str], n_rounds: int, round_steps: int) -> str:
    for model in models.values():
        model.learn(2 * round_steps)  # until replay is there to be drawn
    times = time_in_turns(models, n_rounds, round_steps)
    rows = [
        [name, f"{1 / np.median(own):,.0f}", *(quartiles(times[peer] / own) for peer in peers)] for name, own in times.items()
    ]
    return markdown_table(
        ["Agent", "Steps/s", *(f"Times {peer}: median of {n_rounds} rounds (quartiles)" for peer in peers)], rows
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory never falls, so each measurement of it needs a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stable_baselines3"])
    with context.Pool(1, initializer=use_one_thread) as pool:
        return pool.apply(function, arguments)


def publish(name: str, sections: dict[str, str]) -> None:
    versions = (
        f"Python {platform.python_version()}, torch {th.__version__}, SB3 {stable_baselines3.__version__}, one thread.\n"
    )
    text = "\n".join([versions, *(f"## {title}\n\n{table}" for title, table in sections.items())])
    write_text(RESULTS / f"{name}.md", text)
    print(text)

"""What the speed and scaling scripts share."""

import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import stable_baselines3
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from benchmarks import RESULTS
from sb3_ampo.experiments.store import write_text


def use_one_thread() -> None:
    th.set_num_threads(1)
    threadpool_limits(1)


def seconds_per_step(model: BaseAlgorithm, n_steps: int) -> float:
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(n_steps, reset_num_timesteps=False)
    return (time.perf_counter() - start) / (model.num_timesteps - before)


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

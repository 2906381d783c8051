"""Measure what each scoreboard task pays for acting at random, for doing nothing, and for its hand rule if it has one."""

import csv
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.scoring.report import BASELINES
from benchmarks.scoring.runs import EVALUATION_SEED
from benchmarks.scoring.tasks import TASKS, Task
from sb3_ampo.experiments.envs import canonical_id


def _mask(env: Any) -> np.ndarray | None:
    return env.action_masks().astype(np.int8) if hasattr(env, "action_masks") else None


def at_random(env: Any, observation: Any) -> Any:
    return env.action_space.sample(_mask(env))


def idle(env: Any, observation: Any) -> Any:
    """The action 0, or under a mask the first that is allowed."""
    mask = _mask(env)
    return np.zeros(env.action_space.shape, env.action_space.dtype)[()] if mask is None else mask.argmax()


def by_hand(env: Any, observation: Any) -> Any:
    return env.controller(observation)


def mean_return(env: gym.Env, act: Callable[[Any, Any], Any], n_episodes: int) -> float:
    total = 0.0
    env.unwrapped.action_space.seed(0)
    for episode in range(n_episodes):
        observation, done = env.reset(seed=None if episode else EVALUATION_SEED)[0], False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(env.unwrapped, observation))
            total, done = total + float(reward), terminated or truncated
    return round(total / n_episodes, 3)


def measure(task: Task) -> list[Any]:
    """On as many episodes as an agent is evaluated on, and at least ten."""
    with gym.make(canonical_id(task.env), **task.env_kwargs) as env:
        policies = [at_random, idle, *([by_hand] if hasattr(env.unwrapped, "controller") else [])]
        return [task.name, *(mean_return(env, act, max(task.episodes, 10)) for act in policies), ""][:4]


if __name__ == "__main__":
    rows = [["task", "random", "idle", "hand_rule"], *map(measure, TASKS.values())]
    with BASELINES.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)

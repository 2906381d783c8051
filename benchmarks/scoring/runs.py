"""Training one agent on one task, and the file that keeps each such run."""

import csv
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from joblib import Parallel, delayed
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import threadpool_limits

import sb3_ampo
from benchmarks.scoring.tasks import Task
from sb3_ampo.experiments.agents import make_agent
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.evaluation import play
from sb3_ampo.experiments.plan import Agent

EVALUATION_SEED = 1_000_000  # the same for every run, so that all meet the same first states
_ONLY_ACTIONS = dict.fromkeys(("sac", "td3", "tqc", "crossq"), spaces.Box) | {"dqn": spaces.Discrete}
_WITH_MASKS = {"ampo": "ampo", "mdpo": "mdpo", "npg": "npg", "ppo": "maskable_ppo", "maskable_ppo": "maskable_ppo"}
_WITH_MEMORY = {"ampo": "ampo", "ppo": "recurrent_ppo", "recurrent_ppo": "recurrent_ppo"}


class Result(NamedTuple):
    """One line of the file. A run that raised an error has NaN for its figures."""

    agent: str
    task: str
    seed: int
    steps: int
    greedy_return: float
    training_return: float
    cpu_seconds: float
    commit: str

    @property
    def failed(self) -> bool:
        return bool(np.isnan(self.greedy_return))


def read_results(path: Path) -> list[Result]:
    """The latest line of each run."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    results = [Result(*(kind(row[name]) for name, kind in Result.__annotations__.items())) for row in rows]
    return list({result[:4]: result for result in results}.values())


def run_missing(agents: list[Agent], tasks: list[Task], seeds: range, path: Path, n_jobs: int) -> Iterator[Result]:
    """Do the runs that the file lacks or that failed, and append each to it as it ends."""
    done = {result[:4] for result in read_results(path) if not result.failed}
    runs = [(agent, task, seed) for seed in seeds for agent in agents for task in tasks]
    missing = [(agent, task, seed) for agent, task, seed in runs if (agent.label, task.name, seed, task.steps) not in done]
    path.parent.mkdir(parents=True, exist_ok=True)
    parallel = Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
    for result in filter(None, parallel(delayed(run)(*arguments, _commit()) for arguments in missing)):
        with path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows([result] if file.tell() else [Result._fields, result])
        yield result


def run(agent: Agent, task: Task, seed: int, commit: str) -> Result | None:
    """Train and evaluate on one thread. None if the agent cannot take the task."""
    th.set_num_threads(1)
    try:
        with threadpool_limits(1):
            figures = _train_and_evaluate(agent, task, seed)
    except Exception:  # one failure must not end the other runs
        print(f"{agent.label} failed on {task.name}:\n{traceback.format_exc()}", file=sys.stderr)
        figures = (np.nan, np.nan, np.nan)
    return figures and Result(agent.label, task.name, seed, task.steps, *(round(x, 4) for x in figures), commit)


def options_on(agent: Agent, task: Task) -> dict[str, Any]:
    memory = {"policy": "MlpLstmPolicy"} if task.memory else {}
    return memory | {"device": "cpu", "env_kwargs": task.env_kwargs} | agent.options_for(task.env)


def _train_and_evaluate(agent: Agent, task: Task, seed: int) -> tuple[float, float, float] | None:
    options = options_on(agent, task)
    env = make_env(task.env, options, seed)
    try:
        if (algorithm := _algorithm_for(agent.algorithm, task, env)) is None:
            return None
        model = make_agent(algorithm, env, options, seed=seed)
        start = time.process_time()
        model.learn(task.steps)
        seconds = time.process_time() - start
        training_return = _last_fifth(env, task.steps)
    finally:
        env.close()
    statistics = model.get_vec_normalize_env()
    episodes = play(model, task.env, options, statistics, n_episodes=task.episodes, seed=EVALUATION_SEED, greedy=True)
    return float(np.mean(episodes.returns)), training_return, seconds


def _algorithm_for(algorithm: str, task: Task, env: VecEnv) -> str | None:
    """The algorithm itself, its sibling with memory or masks, or None if neither can take the task."""
    if not isinstance(env.action_space, _ONLY_ACTIONS.get(algorithm, spaces.Space)):
        return None
    if task.memory:
        return _WITH_MEMORY.get(algorithm)
    return _WITH_MASKS.get(algorithm) if env.has_attr("action_masks") else algorithm


def _last_fifth(env: VecEnv, steps: int) -> float:
    """The mean return of the training episodes that ended in the last fifth of the steps."""
    returns: list[Any] = []
    for rewards, lengths in zip(env.env_method("get_episode_rewards"), env.env_method("get_episode_lengths"), strict=True):
        ends = np.cumsum(lengths) * env.num_envs
        returns.extend(np.array(rewards)[(ends > 0.8 * steps) & (ends <= steps)])
    return float(np.mean(returns)) if returns else np.nan


@cache
def _commit() -> str:
    """The commit of the package that is measured, or its version where it is not in a checkout."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, cwd=Path(sb3_ampo.__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or sb3_ampo.__version__

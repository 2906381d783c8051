"""One training run: its settings, how it is carried out, and what it returns."""

import hashlib
import json
import platform
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from threadpoolctl import threadpool_limits

from sb3_ampo.experiments.agents import algorithm_class, make_agent
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.evaluation import SEED_OFFSET, play
from sb3_ampo.experiments.files import quiet_log_writer

# A threshold counts as reached when this many episodes in a row average it.
THRESHOLD_EPISODES = 20


@dataclass(frozen=True)
class Run:
    """All that decides a run's outcome. ``options`` spells out the defaults, so a changed default is a new run."""

    env: str
    algorithm: str
    options: dict[str, Any]
    timesteps: int
    seed: int
    eval_episodes: int
    stop_at: float | None = None
    code: dict[str, str] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "code"}

    @cached_property
    def key(self) -> str:
        package = algorithm_class(self.algorithm).__module__.partition(".")[0]
        parts = [self.settings, import_module(package).__version__, *([self.code] if self.code else [])]
        identity = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


@dataclass
class Outcome:
    """What a worker sends back. The TensorBoard files travel with it, so workers need no shared disk."""

    run: Run
    result: dict[str, Any] = field(default_factory=dict)
    tensorboard: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None


class _EpisodeRecorder(BaseCallback):
    def __init__(self, stop_at: float | None) -> None:
        super().__init__()
        self.stop_at = stop_at
        self.episodes: dict[str, list[float]] = {"steps": [], "seconds": [], "returns": []}
        self.reports_success = False
        self.start = time.perf_counter()

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.reports_success |= "is_success" in info
                self.episodes["steps"].append(self.num_timesteps)
                self.episodes["seconds"].append(round(time.perf_counter() - self.start, 4))
                self.episodes["returns"].append(float(info["episode"]["r"]))
                latest = self.episodes["returns"][-THRESHOLD_EPISODES:]
                if self.stop_at is not None and len(latest) == THRESHOLD_EPISODES and np.mean(latest) >= self.stop_at:
                    return False
        return True


def execute(run: Run) -> Outcome:
    """Train and evaluate on one thread. A failure is returned, not raised, so that the sweep goes on."""
    threads = th.get_num_threads()
    th.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder, threadpool_limits(1), quiet_log_writer():
            result = _train_and_evaluate(run, folder)
            return Outcome(run, result, {path.name: path.read_bytes() for path in Path(folder).iterdir()})
    except Exception:
        return Outcome(run, error=traceback.format_exc())
    finally:
        th.set_num_threads(threads)


def _train_and_evaluate(run: Run, log_folder: str) -> dict[str, Any]:
    env = make_env(run.env, run.options, run.seed)
    logger = configure(log_folder, ["tensorboard"])
    try:
        model = make_agent(run.algorithm, env, run.options, seed=run.seed)
        model.set_logger(logger)
        recorder = _EpisodeRecorder(run.stop_at)
        model.learn(run.timesteps, recorder)
        seconds = time.perf_counter() - recorder.start
    finally:
        logger.close()
        env.close()
    statistics, seed = model.get_vec_normalize_env(), run.seed + SEED_OFFSET
    greedy, sampled = (
        play(model, run.env, run.options, statistics, n_episodes=run.eval_episodes, seed=seed, greedy=mode)
        for mode in (True, False)
    )
    reports_success = recorder.reports_success or greedy.reports_success or sampled.reports_success
    return {
        "versions": _versions(type(model)),
        "episodes": recorder.episodes,
        "steps": model.num_timesteps,
        "seconds": seconds,
        "greedy": greedy.returns,
        "sampled": sampled.returns,
        "greedy_cut": sum(greedy.cut),
        "sampled_cut": sum(sampled.cut),
        "successes": greedy.successes if reports_success else None,
    }


def _versions(agent_class: type) -> dict[str, str]:
    packages = {"sb3_ampo", "stable_baselines3", "torch", "gymnasium", "numpy", agent_class.__module__.partition(".")[0]}
    versions = {package: str(import_module(package).__version__) for package in sorted(packages)}
    return versions | {"python": platform.python_version()}

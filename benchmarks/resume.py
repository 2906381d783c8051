"""Does a run that is cut ten times, by real signals, learn as well as an unbroken one?"""

import contextlib
import io
import multiprocessing
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.measuring import publish, use_one_thread
from sb3_ampo import AMPO
from sb3_ampo.cli.main import main
from sb3_ampo.common.saving import saved_fields
from sb3_ampo.experiments.checkpoints import MODEL_FILE, read_statistics
from sb3_ampo.experiments.evaluation import play
from sb3_ampo.experiments.report import markdown_table
from sb3_ampo.experiments.statistics import interval

ENV, TIMESTEPS, SAVE_FREQ, N_CUTS, SEEDS = "Acrobot-v1", 30_000, 2_000, 10, range(100, 105)
ENDINGS = {"Unbroken": None, "Ten SIGTERMs": signal.SIGTERM, "Ten SIGKILLs": signal.SIGKILL}


def run_until_cut(words: list[str], cut: signal.Signals | None, n_steps: int) -> None:
    """``sb3-ampo train``, in a process whose env sends ``cut`` after ``n_steps``."""
    env_class = type(gym.make(ENV).unwrapped)
    step, steps_left = env_class.step, iter(range(n_steps))

    def step_or_signal(env: gym.Env, action: Any) -> Any:
        if cut is not None and next(steps_left, None) is None:
            signal.raise_signal(cut)
        return step(env, action)

    env_class.step = step_or_signal
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        sys.exit(main(["train", *words]))


def train(folder: Path, seed: int, cut: signal.Signals | None) -> None:
    sizes = f"--timesteps {TIMESTEPS} --save-freq {SAVE_FREQ} --seed {seed} --eval-episodes 0"
    words, model = ["--env", ENV, *sizes.split(), "--out", str(folder), "normalize=true"], folder / MODEL_FILE
    moments = sorted(np.random.default_rng(seed).choice(TIMESTEPS, N_CUTS, replace=False)) if cut else []
    for moment, ending in [*((moment, cut) for moment in moments), (TIMESTEPS, None)]:
        done = saved_fields(model)["num_timesteps"] if model.exists() else 0
        process = multiprocessing.get_context("fork").Process(target=run_until_cut, args=(words, ending, moment - done))
        process.start()
        process.join()
        if process.exitcode not in ((0,) if ending is None else (-ending, 128 + ending)):
            raise RuntimeError(f"`train {' '.join(words)}` ended with {process.exitcode}")
        words = ["--resume", str(folder)]


def returns(seed: int, cut: signal.Signals | None) -> tuple[float, float]:
    """The mean return of the last 20 training episodes, and of 20 greedy ones."""
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder), seed, cut)
        model, statistics = AMPO.load(Path(folder, MODEL_FILE)), read_statistics(Path(folder, MODEL_FILE))
    greedy = play(model, ENV, {"normalize": True}, statistics, n_episodes=20, seed=seed + 1000, greedy=True).returns
    return np.mean([episode["r"] for episode in model.ep_info_buffer][-20:]), np.mean(greedy)


def describe(values: np.ndarray) -> str:
    low, high = interval(values)
    return f"{np.mean(values):.0f} [{low:.0f}, {high:.0f}]"


if __name__ == "__main__":
    use_one_thread()
    AMPO("MlpPolicy", ENV)  # so that the forks inherit what torch imports late
    rows = []
    for name, cut in ENDINGS.items():
        training, greedy = np.array([returns(seed, cut) for seed in SEEDS]).T
        rows.append([name, describe(training), describe(greedy), ", ".join(f"{value:.0f}" for value in greedy)])
    header = ["Run", "Last 20 training episodes", "Greedy", "Greedy, each seed"]
    publish("resume", {f"AMPO on {ENV}, {TIMESTEPS:,} steps: means and 95% intervals": markdown_table(header, rows)})

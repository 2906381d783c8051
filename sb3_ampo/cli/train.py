"""``sb3-ampo train``."""

import itertools
import shlex
from argparse import Namespace
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import ProgressBarCallback
from tqdm.rich import tqdm

from sb3_ampo.cli.evaluate import print_episodes
from sb3_ampo.cli.main import TRAIN_DEFAULTS
from sb3_ampo.cli.signals import Stop, last_words
from sb3_ampo.experiments.agents import OUR_ALGORITHMS, make_agent
from sb3_ampo.experiments.checkpoints import BEST_FILE, MODEL_FILE
from sb3_ampo.experiments.envs import canonical_id, make_env
from sb3_ampo.experiments.files import FolderLock, quiet_log_writer
from sb3_ampo.experiments.options import clean_keys, count, parse_options
from sb3_ampo.experiments.plan import Agent
from sb3_ampo.experiments.record import Record
from sb3_ampo.experiments.store import slug
from sb3_ampo.experiments.training import LOG_FOLDER, Training, is_finished, load_checkpoint
from sb3_ampo.parsing import choice


def run(arguments: Namespace) -> int:
    options = clean_keys(parse_options(arguments.options))
    save_freq = None if arguments.save_freq is None else count("--save-freq", arguments.save_freq, 0)
    flags = {name: value for name in TRAIN_DEFAULTS if (value := getattr(arguments, name)) is not None}
    if arguments.resume is None:
        _start(_new_record(TRAIN_DEFAULTS | flags, options, save_freq), arguments.out, arguments.stop)
        return 0
    if fixed := [*(f"--{name.replace('_', '-')}" for name in flags), *(f"{name}=" for name in options if name != "device")]:
        raise ValueError(f"--resume keeps the run's own settings, so leave out {fixed[0]}; --save-freq and device= may change")
    _resume(arguments.resume, options, save_freq, arguments.stop)
    return 0


def _new_record(flags: dict[str, Any], options: dict[str, Any], save_freq: int | None) -> Record:
    algorithm, env_id = choice("--algo", flags["algo"], OUR_ALGORITHMS), canonical_id(flags["env"])
    config = choice("--config", flags["config"], ("defaults", "zoo"))
    return Record(
        env=env_id,
        algorithm=algorithm,
        options=Agent(algorithm, algorithm, config, options).options_for(env_id),
        timesteps=count("--timesteps", flags["timesteps"]),
        seed=None if flags["seed"] is None else count("--seed", flags["seed"], 0, 2**31),
        eval_episodes=count("--eval-episodes", flags["eval_episodes"], 0),
        save_freq=save_freq,
    )


def _start(record: Record, out: Path | None, stop: Stop) -> None:
    if out is not None and out.is_dir():
        with FolderLock(out):  # early as well, since building an env can take long
            _refuse_to_overwrite(out)
    with ExitStack() as open_env:
        env = open_env.enter_context(closing(make_env(record.env, record.options, record.seed)))
        model = make_agent(record.algorithm, env, record.options, seed=record.seed)
        folder = out or _new_folder(f"{record.algorithm}-{slug(record.env)}")
        with FolderLock(folder):
            _refuse_to_overwrite(folder)
            record.write(folder)
            _train(Training(folder, record, model), open_env, stop)


def _resume(folder: Path, options: dict[str, Any], save_freq: int | None, stop: Stop) -> None:
    if not is_finished(folder, record := Record.read(folder)):  # before the lock, which would change the folder
        with FolderLock(folder):
            if not is_finished(folder, record := Record.read(folder)):
                record = replace(record, options=record.options | options)
                _go_on(folder, record if save_freq is None else replace(record, save_freq=save_freq), stop)
                return
    print(f"{folder} has already finished its {record.timesteps:,} steps; nothing was changed.")


def _go_on(folder: Path, record: Record, stop: Stop) -> None:
    with ExitStack() as open_env:
        env = open_env.enter_context(closing(make_env(record.env, record.options, record.seed)))
        if (folder / MODEL_FILE).exists():
            model = load_checkpoint(folder, record, env)
        else:
            model = make_agent(record.algorithm, env, record.options, seed=record.seed)
        record.write(folder)
        print(f"Resuming at step {model.num_timesteps:,} of {record.timesteps:,}.")
        _train(Training(folder, record, model), open_env, stop)


def _refuse_to_overwrite(folder: Path) -> None:
    if (folder / MODEL_FILE).exists() or (folder / BEST_FILE).exists():
        raise ValueError(f"{folder} already holds a model; choose another --out, or go on with --resume")


def _new_folder(name: str) -> Path:
    """Created here, so that two commands that start together cannot choose the same."""
    numbers = itertools.count(1)
    Path("runs").mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{next(numbers)}")).mkdir()
            return folder


def _train(training: Training, open_env: ExitStack, stop: Stop) -> None:
    folder, bar = training.folder, _ProgressBar(stop)
    try:
        with closing(bar), quiet_log_writer():
            training.run([bar])
    except BaseException:
        if training.saved_at:
            command = f"sb3-ampo train --resume {shlex.quote(str(folder))}"
            last_words(f"Saved {folder / MODEL_FILE} at step {training.saved_at:,}. To go on: {command}")
        raise
    open_env.close()  # before the evaluation opens another
    print(f"Model: {folder / MODEL_FILE}")
    print(f"TensorBoard log: tensorboard --logdir {shlex.quote(str(folder / LOG_FOLDER))}")
    if training.record.eval_episodes:
        print_episodes(training.evaluate(), greedy=True)
        cut = f", which counts {n_cut} cut episodes only up to the cut" if (n_cut := training.best["cut"]) else ""
        print(f"Best model: {folder / BEST_FILE}, chosen for a greedy return of {training.best['return']:.2f}{cut}")


class _ProgressBar(ProgressBarCallback):
    """Counts from where a resumed run starts, and gives the terminal back however the run ends."""

    def __init__(self, stop: Stop) -> None:
        super().__init__()
        self.stop = stop

    def _on_training_start(self) -> None:
        self.pbar = tqdm(total=self.locals["total_timesteps"], initial=self.model.num_timesteps)

    def _on_step(self) -> bool:
        self.stop.check()
        return super()._on_step()

    def _on_training_end(self) -> None:
        """Left to ``close``, which comes after the save."""

    def close(self) -> None:
        with suppress(AttributeError, OSError, SystemExit):  # it never opened, or its terminal or pipe has gone
            super()._on_training_end()

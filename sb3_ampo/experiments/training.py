"""One long run in a folder: checkpoints as it goes, its best model, and going on after a cut."""

import copy
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from threadpoolctl import threadpool_limits

from sb3_ampo.common.saving import saved_fields
from sb3_ampo.experiments.agents import algorithm_class
from sb3_ampo.experiments.checkpoints import (
    BEST_FILE,
    MODEL_FILE,
    model_bytes,
    read_progress,
    read_statistics,
    restore_replay,
    write_checkpoint,
)
from sb3_ampo.experiments.evaluation import SEED_OFFSET, Episodes, play
from sb3_ampo.experiments.files import NO_ROOM, check_writable, finish_even_if_interrupted
from sb3_ampo.experiments.record import Record

LOG_FOLDER = "tensorboard"
AUTOMATIC_STEPS, AUTOMATIC_SECONDS = 50_000, 300
_TRAINING_PER_CHECKPOINT = 9  # automatic checkpoints take a tenth of the time at most
_NO_BEST = {"return": -math.inf, "cut": 0, "stuck": 0}


def is_finished(folder: Path, record: Record) -> bool:
    if not (path := folder / MODEL_FILE).exists():
        return False
    # The steps alone cannot tell: a cut may come between the last step and the last update.
    return read_progress(path).get("finished", saved_fields(path)["num_timesteps"] >= record.timesteps)


def load_checkpoint(folder: Path, record: Record, env: VecEnv) -> Any:
    """The agent as the folder's latest checkpoint has it. The env starts new episodes."""
    path, device = folder / MODEL_FILE, record.options.get("device", "auto")
    model = algorithm_class(record.algorithm).load(path, env, device=device)
    restore_replay(path, model)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        _set_moments(normalizer, _moments(read_statistics(path)))
    if record.seed is not None:
        # The run's own seed would replay its first episodes after every cut.
        seed = int(np.random.default_rng([record.seed, model.num_timesteps]).integers(2**31))
        set_random_seed(seed)
        env.seed(seed)
    return model


def _score(episodes: Episodes) -> dict[str, Any]:
    """A cut episode that earned nothing is a loop, whose return may hide what it would cost to end: such a model ranks last.

    One that did earn, as in a balancing task, is the success that the env asks for, and counts with its return so far.
    """
    stuck = sum(cut and earned <= 0 for earned, cut in zip(episodes.returns, episodes.cut, strict=True))
    return {"return": float(np.mean(episodes.returns)), "cut": sum(episodes.cut), "stuck": stuck}


def _moments(normalizer: VecNormalize | None) -> dict[str, Any]:
    names = () if normalizer is None else ("obs_rms", "ret_rms") if normalizer.norm_obs else ("ret_rms",)
    return {name: copy.deepcopy(getattr(normalizer, name)) for name in names}


def _set_moments(normalizer: VecNormalize | None, moments: dict[str, Any]) -> None:
    for name, value in moments.items():
        setattr(normalizer, name, value)


class Training(BaseCallback):
    """Trains a new or loaded agent to the record's budget. The caller holds the folder's lock."""

    def __init__(self, folder: Path, record: Record, model: Any) -> None:
        super().__init__()
        self.folder, self.record, self.model = folder, record, model
        best = folder / BEST_FILE
        self.best: dict[str, Any] = _NO_BEST | (read_progress(best) if best.exists() else {})
        self._first_step = self._updated_at = self.saved_at = model.num_timesteps
        self._save_ended, self._save_seconds = time.monotonic(), 0.0
        self._good_moments: dict[str, Any] = {}

    def run(self, callbacks: Sequence[BaseCallback] = ()) -> None:
        """Whatever ends the run, what it learned is saved."""
        model = self.model
        model.tensorboard_log = str(self.folder / LOG_FOLDER)
        check_writable(self.folder, len(model_bytes(model)))
        # More threads only slow a small network down; a convolutional one keeps torch's default.
        convolutional = any(isinstance(module, th.nn.Conv2d) for module in model.policy.modules())
        with self._logging(), threadpool_limits(None if convolutional else 1):
            try:
                model.learn(max(self.record.timesteps - self._first_step, 0), [self, *callbacks], reset_num_timesteps=False)
            except Exception:
                # A run that fails before any update leaves nothing that would block its corrected command.
                if self._updated_at > self.saved_at:
                    _set_moments(model.get_vec_normalize_env(), self._good_moments)  # a NaN may be what failed
                    finish_even_if_interrupted(self._save)
                raise
            except BaseException:
                if model.num_timesteps > self._first_step:
                    self._save()
                raise
            finish_even_if_interrupted(lambda: self._save(finished=model.num_timesteps >= self.record.timesteps))

    def evaluate(self) -> Episodes:
        """Greedy episodes of the agent as it is, which becomes the best model if it beats the last."""
        record, statistics = self.record, self.model.get_vec_normalize_env()
        seed = None if record.seed is None else record.seed + SEED_OFFSET
        episodes = play(
            self.model, record.env, record.options, statistics, n_episodes=record.eval_episodes, seed=seed, greedy=True
        )
        score = _score(episodes)
        if (-score["stuck"], score["return"]) >= (-self.best["stuck"], self.best["return"]) or self.best == _NO_BEST:
            write_checkpoint(self.folder / BEST_FILE, self.model, score, with_replay=False)
            self.best = score
        return episodes

    @contextmanager
    def _logging(self) -> Iterator[None]:
        logs = self.folder / LOG_FOLDER / f"{type(self.model).__name__}_1"
        check_writable(logs)
        try:
            log = TensorBoardOutputFormat(str(logs))
            with closing(Logger(str(logs), [log])) as logger:
                # Tells TensorBoard to drop the points that a killed run logged after its last checkpoint.
                restart = Event(session_log=SessionLog(status=SessionLog.START))
                log.writer.file_writer.add_event(restart, self._first_step + 1)  # type: ignore[attr-defined]
                self.model.set_logger(logger)
                yield
        except OSError as error:
            if error.errno in NO_ROOM and error.filename is None:
                error.filename = str(logs)
            raise

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        """Between updates, where no step that was taken is still waiting to be learned from."""
        self._updated_at = self.model.num_timesteps
        self._good_moments = _moments(self.model.get_vec_normalize_env())
        if self._updated_at > self.saved_at and self._checkpoint_is_due():
            start = time.monotonic()
            self._save()
            if self.record.eval_episodes:
                self._evaluate_on_the_way()
            self._save_ended = time.monotonic()
            self._save_seconds = self._save_ended - start

    def _checkpoint_is_due(self) -> bool:
        steps, every = self.model.num_timesteps, self.record.save_freq
        if every is not None:
            return every > 0 and steps // every > self.saved_at // every
        seconds = time.monotonic() - self._save_ended
        affordable = seconds >= _TRAINING_PER_CHECKPOINT * self._save_seconds
        return affordable and (steps - self.saved_at >= AUTOMATIC_STEPS or seconds >= AUTOMATIC_SECONDS)

    def _save(self, finished: bool = False) -> None:
        write_checkpoint(self.folder / MODEL_FILE, self.model, {"finished": finished}, with_replay=not finished)
        self.saved_at = self.model.num_timesteps

    def _evaluate_on_the_way(self) -> None:
        try:
            episodes = self.evaluate()
        except Exception as error:  # such as an env of which only one can be open
            warnings.warn(f"A checkpoint could not be evaluated, and training goes on: {error}", stacklevel=1)
            return
        self.logger.record("eval/mean_reward", np.mean(episodes.returns))
        if any(episodes.cut):
            self.logger.record("eval/cut_episodes", sum(episodes.cut))
        if episodes.reports_success:
            self.logger.record("eval/success_rate", np.mean(episodes.successes))
        self.logger.dump(self.model.num_timesteps)

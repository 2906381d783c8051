"""The base of all three agents: the loop of rollouts and guarded updates."""

import math
from abc import abstractmethod
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.common.collection import Collector
from sb3_ampo.common.persistence import PersistentAlgorithm
from sb3_ampo.common.policies import Observation
from sb3_ampo.learning.cloning import clone, trust_in_critic
from sb3_ampo.learning.guard import blaming_huge_observations, rollback_on_failure
from sb3_ampo.learning.stepping import Stepper
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.parsing import integer, number

Model = TypeVar("Model", bound="MirrorDescentAlgorithm")


class MirrorDescentAlgorithm(PersistentAlgorithm):
    """Subclasses give ``_make_policy``, ``_estimate`` and ``_update``."""

    first_action = "policy"
    _last_memory: np.ndarray | None = None  # a recurrent policy's state
    _step_correction = 1.0
    _cloned_at: int | None = None  # the steps learned from when `pretrain` last ran

    @abstractmethod
    def _update(self, rollout: Transitions) -> None:
        """One iteration of the algorithm."""

    @abstractmethod
    def _estimate(self, rollout: Transitions) -> Estimates:
        """What the model says of a finished rollout, for a callback that reads the buffer. It changes nothing."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self.collector = Collector()

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        return self.collector.collect(self, env, callback, rollout_buffer)

    def learn(
        self: Model,
        total_timesteps: float,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Model:
        """Train, as PPO's ``learn`` does.

        :param use_masking: None takes masks from the env's ``action_masks()``, or else from ``obs["action_mask"]``.
            True insists on masks, and looks in ``info["action_mask"]`` too. False ignores them
        """
        self.collector.choose_masking(self, use_masking, reset_num_timesteps)
        self._check_options()
        budget: Any = math.inf if total_timesteps == math.inf else math.ceil(number("total_timesteps", total_timesteps))
        self._trained_normalized = self._normalizes_observations()
        if self._custom_logger:
            self._drop_update_metrics()  # they were written when the last `learn` ended
        iterations_before = self._n_iterations
        super().learn(budget, callback, log_interval, tb_log_name or type(self).__name__, reset_num_timesteps, progress_bar)
        if log_interval is not None and self._n_iterations > iterations_before:
            self._write_last_update()
        return self

    def _write_last_update(self) -> None:
        """SB3 logs before each update, which would lose the last one. Its metrics stay readable too, as PPO's do."""
        logger = self.logger
        values, excluded = dict(logger.name_to_value), dict(logger.name_to_excluded)
        logger.dump(self.num_timesteps)
        for key in filter(_is_update_metric, values):
            logger.record(key, values[key], excluded[key])

    def _drop_update_metrics(self) -> None:
        for key in list(filter(_is_update_metric, self.logger.name_to_value)):
            del self.logger.name_to_value[key], self.logger.name_to_excluded[key]

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may run past the budget.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def train(self) -> None:
        """Update on the latest rollout. If that fails or is interrupted, the model stays as it was."""
        self._check_options()
        buffer = self.rollout_buffer
        rollout = buffer.rollout()
        with blaming_huge_observations(buffer.observations), rollback_on_failure(self):
            self._update(rollout)
            self._n_iterations += 1
            self._steps_learned += buffer.buffer_size * buffer.n_envs
        self.logger.record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def pretrain(self: Model, observations: Any, actions: Any, action_masks: Any = None, *, n_steps: int = 1500) -> Model:
        """Clone demonstrations. Later learning starts gently, so that the clone lasts until the critic can improve on it.

        :param observations: a batch, as ``predict`` takes it
        :param actions: a batch, as the env takes them. A Box action counts as its nearest bin
        :param n_steps: gradient steps, of 256 rows each
        """
        n_steps, demonstrations = (
            integer("n_steps", n_steps),
            self.policy.read_demonstrations(observations, actions, action_masks),
        )
        with rollback_on_failure(self):
            self.policy.update_statistics(demonstrations[0])
            self.policy.set_training_mode(True)
            clone(self.policy, *demonstrations, n_steps, self.rng)
            self.policy.set_training_mode(False)
            self._cloned_at = self._steps_learned
        return self

    @property
    def _trust(self) -> float:
        return 1.0 if self._cloned_at is None else trust_in_critic(self._steps_learned - self._cloned_at)

    def _stepper(self) -> Stepper:
        schedule = self._step_schedule
        amount = schedule(self._current_progress_remaining, self._n_iterations)
        return Stepper(self.policy, schedule, amount * self._trust, self._step_correction)

    def _state_weights(self, transitions: Transitions) -> th.Tensor:
        """The weight of each row's state, summing to 1."""
        if self.state_weighting == "visits":
            return th.full((len(transitions),), 1 / len(transitions), device=self.device)
        # Counted from the earliest step in the batch: γ^t would underflow deep inside a long episode.
        weights = self.gamma ** (transitions.episode_steps - transitions.episode_steps.min()).float()
        return weights / weights.sum()

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As PPO's ``predict``. ``action_masks`` is true where an action is legal."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def action_probabilities(self, observation: Observation, action_masks: Any = None, **memory: Any) -> np.ndarray:
        """π(·|s), with the components side by side on the last axis, as in sb3-contrib's masks.

        :param memory: for a recurrent policy, ``state`` and ``episode_start`` as in ``predict``
        """
        return self.policy.action_probabilities(observation, action_masks, **memory)


def _is_update_metric(key: str) -> bool:
    return key.startswith("train/")

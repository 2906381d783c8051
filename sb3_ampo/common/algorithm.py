"""The base of all three agents: options, the guarded update, step control, logging, and save and load."""

import inspect
import io
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import explained_variance

from sb3_ampo.common.actions import ActionLayout
from sb3_ampo.common.buffers import MirrorRolloutBuffer, Transitions
from sb3_ampo.common.collection import RolloutCollector
from sb3_ampo.common.guard import NON_FINITE_UPDATE, rollback_on_failure
from sb3_ampo.common.observations import leaf_spaces
from sb3_ampo.common.policies import Observation, ProjectionPolicy
from sb3_ampo.common.saving import (
    FORMAT_VERSION,
    as_plain_data,
    atomic_path,
    find_model,
    saved_fields,
    strict_unpickling,
    with_zip_suffix,
)
from sb3_ampo.common.stepping import DivergenceStep, PolicyTable, log_movement
from sb3_ampo.parsing import choice, flag, integer, number, refuse_unknown, split_choice
from sb3_ampo.schedules import Constant, Divergence, ScheduleLike, make_schedule

_PPO_ONLY = {
    "clip_range": "step_size, such as step_size='divergence:0.03', limits how far an update moves the policy",
    "target_kl": "use step_size='divergence:x'",
    "clip_range_vf": "the critic normalises its own targets, so there is nothing to clip",
    "vf_coef": "the critic has a fit of its own, so there is no loss to weigh; learning_rate and n_epochs control it",
    "use_sde": "Box actions are explored on a grid; see n_bins",
    "sde_sample_freq": "Box actions are explored on a grid; see n_bins",
}
_MIN_STEPS_PER_ENV = 16


class MirrorDescentAlgorithm(RolloutCollector):
    """Subclasses give ``_make_policy``, ``_evaluate_rollout`` and ``_update``. See ``AMPO`` for the arguments."""

    algorithm_name: ClassVar[str]
    default_rollout_size: ClassVar[int]
    default_divergence: ClassVar[float]
    # The saved weights mean something else under another value of these.
    _fixed_after_saving: ClassVar[tuple[str, ...]] = ("n_bins",)

    def __init__(self, policy: str | type[ProjectionPolicy], env: GymEnv | str | None, options: dict[str, Any]) -> None:
        """:param options: the ``locals()`` of the subclass's constructor, from which the shared arguments are taken"""
        self._refuse_unknown(options["unknown"])
        if isinstance(policy, str):
            policy = choice("policy", policy, self.policy_aliases)
        elif not (isinstance(policy, type) and issubclass(policy, tuple(self.policy_aliases.values()))):
            raise ValueError(f"policy must be one of {', '.join(self.policy_aliases)}, or a subclass of one; got {policy!r}")
        if isinstance(env, str):
            env = gym.make(env)  # SB3 would switch rendering on, which can cost more than the training
        if env is not None:
            ActionLayout(env.action_space, options["n_bins"])  # our errors name the remedy; SB3's assertions would come first
            leaf_spaces(env.observation_space)
        for_sb3: dict[str, Any] = {
            name: options[name] for name in inspect.signature(OnPolicyAlgorithm).parameters if name in options
        }
        for_sb3.update(policy=policy, env=env, vf_coef=0.0, use_sde=False, sde_sample_freq=-1, _init_setup_model=False)
        super().__init__(**for_sb3)
        self.step_size: ScheduleLike | None = options["step_size"]
        self.normalize_advantage: bool = options["normalize_advantage"]
        self.baseline: bool = options["baseline"]
        self.state_weighting: str = options["state_weighting"]
        self.n_bins: int | None = options["n_bins"]
        self.algorithm = self.algorithm_name
        self.format_version = FORMAT_VERSION
        self._n_iterations = 0
        self._step_correction = 1.0
        self._trained_normalized = False

    @property
    def n_steps(self) -> int:
        """Steps per env in a rollout. Left at None, it follows the number of envs, also after ``load``."""
        chosen = self.__dict__["n_steps"]
        return max(self.default_rollout_size // self.n_envs, _MIN_STEPS_PER_ENV) if chosen is None else chosen

    @n_steps.setter
    def n_steps(self, value: int | None) -> None:
        self.__dict__["n_steps"] = value

    @abstractmethod
    def _make_policy(self) -> ProjectionPolicy: ...

    @abstractmethod
    def _update(self) -> None:
        """One iteration of the algorithm, on what ``_evaluate_rollout`` prepared."""

    def _setup_model(self) -> None:
        # `load` writes into __dict__ and then calls this, so options are checked here and not in __init__.
        if not hasattr(self, "observation_space"):
            raise ValueError("env must be a Gymnasium env, a VecEnv or an env id; got None")
        self._check_options()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)
        default_step = Divergence(Constant(self.default_divergence * self.policy.score_unit))
        self._step_schedule = default_step if self.step_size is None else make_schedule(self.step_size)
        self.rollout_buffer = self._make_buffer()

    def _check_options(self) -> None:
        if self.__dict__["n_steps"] is not None:
            self.n_steps = integer("n_steps", self.n_steps)
        if self.seed is not None:
            self.seed = integer("seed", self.seed, 0, 2**32 - 1)
        self.gamma = number("gamma", self.gamma, high=1)
        self.gae_lambda = number("gae_lambda", self.gae_lambda, high=1)
        self.ent_coef = number("ent_coef", self.ent_coef)
        self._stats_window_size = integer("stats_window_size", self._stats_window_size)
        self.normalize_advantage = flag("normalize_advantage", self.normalize_advantage)
        self.baseline = flag("baseline", self.baseline)
        self.state_weighting = choice("state_weighting", self.state_weighting, ("visits", "discounted"))
        self.step_size = as_plain_data(self.step_size)
        self.learning_rate = as_plain_data(self.learning_rate)

    def _setup_lr_schedule(self) -> None:
        self._schedule_learning_rate(self.learning_rate)

    def _schedule_learning_rate(self, spec: ScheduleLike) -> None:
        schedule = make_schedule(spec, "learning_rate")
        if isinstance(schedule, Divergence):
            raise ValueError("learning_rate cannot be set from a divergence; step_size can")
        self.lr_schedule = lambda progress_remaining: schedule(progress_remaining, self._n_iterations)

    def _make_buffer(self) -> MirrorRolloutBuffer:
        buffer_class = self.rollout_buffer_class or MirrorRolloutBuffer
        if not issubclass(buffer_class, MirrorRolloutBuffer):
            raise ValueError("rollout_buffer_class must be a subclass of sb3_ampo.common.buffers.MirrorRolloutBuffer")
        return buffer_class(
            self.n_steps,
            self.observation_space,
            self.action_space,
            self.policy.layout,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )

    def _instantiate_policy(self, **ours: Any) -> Any:
        """The policy, from ``policy_kwargs`` and the agent's own options for it."""
        if not isinstance(self.policy_kwargs, dict):
            raise ValueError(f"policy_kwargs must be a dict; got {self.policy_kwargs!r}")
        if misplaced := [name for name in ours if name in self.policy_kwargs]:
            raise ValueError(f"{misplaced[0]} is an argument of {type(self).__name__}, not of policy_kwargs")
        return self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs, **ours)

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str]) -> None:
        constructors = [base.__init__ for base in cls.__mro__[: cls.__mro__.index(MirrorDescentAlgorithm)]]  # type: ignore[misc]
        parameters = [p for constructor in constructors for p in inspect.signature(constructor).parameters.values()]
        known = {p.name for p in parameters if p.default is not p.empty and not p.name.startswith("_")}
        for name in names:
            if name in _PPO_ONLY:
                raise TypeError(f"{cls.__name__} has no {name}, which is PPO's: {_PPO_ONLY[name]}")
        refuse_unknown(cls.__name__, names, known, TypeError)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Self:
        """Train, as PPO's ``learn`` does.

        :param use_masking: whether to use the env's ``action_masks()``; None uses them if it has them
        """
        self._choose_masking(use_masking)
        total_timesteps = integer("total_timesteps", total_timesteps, 0)
        self._trained_normalized = self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs
        iterations_before = self._n_iterations
        name = tb_log_name or type(self).__name__
        super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        if log_interval is not None and self._n_iterations > iterations_before:
            self.logger.dump(self.num_timesteps)  # SB3 logs before each update, which would lose the last one
        return self

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may run past the budget.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def train(self) -> None:
        """Update on the latest rollout. If that fails or is interrupted, the weights stay as they were."""
        with rollback_on_failure(self.policy):
            self._update()
        self._n_iterations += 1
        buffer = self.rollout_buffer
        self.logger.record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _scheduled_step(self) -> float:
        """This update's η, or the divergence wanted of it."""
        return self._step_schedule(self._current_progress_remaining, self._n_iterations)

    def _take_step(self, table: PolicyTable, q_values: th.Tensor, spread: float, move: Callable[[float], th.Tensor]) -> None:
        """Choose η, move the policy with it, and log how far it went.

        :param spread: the typical size of an advantage in ``q_values``, which bounds a step set from a divergence
        :param move: takes η, changes the weights, and returns the new scores on the table's states
        """
        step_size, solved = self._scheduled_step(), None
        if isinstance(self._step_schedule, Divergence):
            cap = self.policy.score_unit / spread if spread > 0 else 0.0
            solved = DivergenceStep.solve(self.policy, table, q_values, step_size, self._step_correction, cap)
            step_size = solved.size
        if not (q_values.isfinite().all() and math.isfinite(step_size)):
            raise ValueError(NON_FINITE_UPDATE)
        moved = log_movement(self.logger, self.policy, table, move(step_size) if step_size > 0 else table.scores)
        if not math.isfinite(moved):
            raise ValueError(NON_FINITE_UPDATE)
        if solved is not None:
            self._step_correction = solved.next_correction(moved)
        self.logger.record("train/step_size", step_size)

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

    def action_probabilities(self, observation: Observation, action_masks: Any = None) -> np.ndarray:
        """π(·|s), with the components side by side on the last axis, as in sb3-contrib's masks."""
        return self.policy.action_probabilities(observation, action_masks)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "lr_schedule", "_step_schedule", "_batch", "_use_masking"]

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As PPO's ``save``, but a failure leaves an earlier file intact. ``.zip`` is added to a name without it."""
        if not isinstance(path, str | Path):
            super().save(path, exclude, include)
            return
        with atomic_path(with_zip_suffix(path)) as temporary, temporary.open("wb") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As PPO's ``load``. Keyword arguments replace saved options, and are checked like the constructor's."""
        cls._refuse_unknown(kwargs)
        cls._check_saved(saved_fields(path), (custom_objects or {}) | kwargs)
        with strict_unpickling():
            model = super().load(find_model(path), env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if env is not None and model._trained_normalized and model._vec_normalize_env is None:
            warnings.warn(
                "This model was trained under VecNormalize, but the env lacks it: use VecNormalize.load", stacklevel=2
            )
        return model

    @classmethod
    def _check_saved(cls, saved: dict[str, Any], changes: dict[str, Any]) -> None:
        if saved.get("algorithm") != cls.algorithm_name:
            raise ValueError(
                f"This file holds a model of {saved.get('algorithm', 'another library')}, not {cls.algorithm_name}"
            )
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"This model has format {saved['format_version']}, newer than {FORMAT_VERSION}: upgrade sb3-ampo")
        for name in set(cls._fixed_after_saving) & set(changes):
            # A pickled object shows as a dict here, and may be replaced: that is how to repair one that fails to load.
            if not isinstance(saved[name], dict) and split_choice(str(changes[name])) != split_choice(str(saved[name])):
                raise ValueError(f"{name} cannot change on load: the weights were learned with {saved[name]!r}")

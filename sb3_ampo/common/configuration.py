"""The options that all three agents have, and the policy and buffer that are built from them."""

from abc import abstractmethod
from collections import deque
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.common.devices import choose_device
from sb3_ampo.common.options import Option, PpoOption, clean_options
from sb3_ampo.common.overrides import overrides
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.learning.randomness import make_generator
from sb3_ampo.migration import FORMAT_VERSION, building_as
from sb3_ampo.parsing import choice, flag, integer, number
from sb3_ampo.schedules import Constant, Divergence, ScheduleLike, StepSchedule, is_builtin, make_schedule
from sb3_ampo.spaces.adaptation import adapt_env
from sb3_ampo.spaces.components import Bins, read_components
from sb3_ampo.spaces.observations import leaf_spaces
from sb3_ampo.spaces.structure import named_leaves

MIN_STEPS_PER_ENV = 16
share = partial(number, high=1)


def check_schedule(name: str, spec: ScheduleLike) -> ScheduleLike:
    """A built-in schedule is kept as its string, which outlives any change to our classes."""
    if isinstance(make_schedule(spec, name), Divergence) and name != "step_size":
        raise ValueError(f"{name} cannot be set from a divergence; step_size can")
    return str(spec) if is_builtin(spec) else spec


def _check_buffer_class(name: str, buffer_class: Any) -> type[MirrorRolloutBuffer]:
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, MirrorRolloutBuffer)):
        raise ValueError(f"{name} must be a subclass of sb3_ampo.common.buffers.MirrorRolloutBuffer")
    return buffer_class


def _check_bins(name: str, n_bins: Any) -> Any:
    """As plain data. The layout checks the counts against the space."""
    return n_bins if np.ndim(n_bins) == 0 else np.ravel(n_bins).tolist()


def _check_dict(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a dict; got {value!r}")
    return value


def forget_lr_schedule(model: Any) -> None:
    """SB3's users assign to ``lr_schedule`` too. The later assignment wins."""
    vars(model).pop("lr_schedule", None)


def _resize_episode_window(model: Any) -> None:
    if model.ep_info_buffer is not None:
        model.ep_info_buffer = deque(model.ep_info_buffer, model._stats_window_size)
        model.ep_success_buffer = deque(model.ep_success_buffer, model._stats_window_size)


class ConfiguredAlgorithm(OnPolicyAlgorithm):
    """SB3's on-policy base, with options that take effect whenever they are assigned. See ``AMPO`` for their meaning."""

    algorithm_name: ClassVar[str]
    # Format 1's defaults. A subclass that sets one of them gets that value throughout.
    default_rollout_size: ClassVar[int]
    default_divergence: ClassVar[float]
    policy: ProjectionPolicy  # type: ignore[assignment]
    rollout_buffer: MirrorRolloutBuffer

    learning_rate: Any = Option(check_schedule, optional=True, on_change=forget_lr_schedule)
    n_steps: Any = Option(integer, default=lambda model: model._default_n_steps())
    gamma: Any = Option(share)
    gae_lambda: Any = Option(share)
    ent_coef: Any = Option(number)
    step_size = Option[ScheduleLike | None](check_schedule, optional=True)
    normalize_advantage = Option[bool](flag)
    baseline = Option[bool](flag)
    state_weighting = Option[str](partial(choice, known=("visits", "discounted")))
    n_bins = Option[Bins](_check_bins, optional=True, fixed=True)
    policy_kwargs: Any = Option(_check_dict, fixed=True)
    rollout_buffer_class: Any = Option(_check_buffer_class, optional=True)
    rollout_buffer_kwargs: Any = Option(_check_dict)
    seed: Any = Option(
        partial(integer, low=0, high=2**32 - 1), optional=True, on_change=lambda model: model.set_random_seed(model.seed)
    )
    clip_range = PpoOption()
    clip_range_vf = PpoOption()
    target_kl = PpoOption()
    vf_coef: Any = PpoOption()
    use_sde: Any = PpoOption()
    sde_sample_freq: Any = PpoOption()

    def __init__(
        self,
        policy: str | type[ProjectionPolicy],
        env: GymEnv | str | None,
        *,
        learning_rate: ScheduleLike | None,
        n_steps: int | None,
        gamma: float,
        gae_lambda: float | None,
        step_size: ScheduleLike | None,
        ent_coef: float | None,
        normalize_advantage: bool,
        baseline: bool,
        state_weighting: str,
        n_bins: Bins,
        max_grad_norm: float | None,
        rollout_buffer_class: type[MirrorRolloutBuffer] | None,
        rollout_buffer_kwargs: dict[str, Any] | None,
        stats_window_size: int,
        tensorboard_log: str | None,
        policy_kwargs: dict[str, Any] | None,
        verbose: int,
        seed: int | None,
        device: th.device | str,
    ) -> None:
        if isinstance(env, str):
            env = gym.make(env)  # SB3 would switch rendering on, which can cost more than the training
        super().__init__(
            self._read_policy(policy, env),
            env,  # type: ignore[arg-type]
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,
            gae_lambda=gae_lambda,  # type: ignore[arg-type]
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=False,
            sde_sample_freq=-1,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.step_size = step_size
        self.normalize_advantage = normalize_advantage
        self.baseline = baseline
        self.state_weighting = state_weighting
        self.n_bins = n_bins
        self.algorithm = self.algorithm_name
        self.format_version = FORMAT_VERSION
        self._defaults_format = FORMAT_VERSION  # an option left at None means what it meant in this format
        self._automatic_device = device == "auto"
        self._n_iterations = 0
        self._steps_learned = 0  # unlike `num_timesteps`, `learn` never resets it

    def _read_policy(self, policy: Any, env: Any) -> Any:
        if isinstance(policy, str):
            name = choice("policy", policy, self.policy_aliases)
            # Given a name, SB3 insists on MultiInputPolicy for a Dict, which a Tuple is about to become.
            space = (
                env.single_observation_space
                if isinstance(env, gym.vector.VectorEnv)
                else getattr(env, "observation_space", None)
            )
            return self.policy_aliases[name] if isinstance(space, spaces.Tuple) else name
        if not (isinstance(policy, type) and issubclass(policy, tuple(self.policy_aliases.values()))):
            raise ValueError(f"policy must be one of {', '.join(self.policy_aliases)}, or a subclass of one; got {policy!r}")
        return policy

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = adapt_env(env)
        # Our errors name the remedy, and SB3's assertions would come first.
        if isinstance(env, VecEnv | gym.Env):
            read_components(list(named_leaves(env.action_space).values()), None)
            leaf_spaces(env.observation_space)
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @property
    def stats_window_size(self) -> int:
        return self._stats_window_size

    @stats_window_size.setter
    def stats_window_size(self, value: int) -> None:
        self._stats_window_size = integer("stats_window_size", value)
        _resize_episode_window(self)

    def _default_n_steps(self) -> int:
        size = self.default_rollout_size if overrides(self, "default_rollout_size") else self._usual_rollout_size()
        return max(size // self.n_envs, MIN_STEPS_PER_ENV)

    @abstractmethod
    def _usual_rollout_size(self) -> int:
        """Over all envs."""

    def lr_schedule(self, progress_remaining: float) -> float:
        return make_schedule(self.learning_rate, "learning_rate")(progress_remaining, self._n_iterations)

    def _setup_lr_schedule(self) -> None:
        forget_lr_schedule(self)

    @property
    def _step_schedule(self) -> StepSchedule:
        if self.step_size is None:
            wanted = self.default_divergence if overrides(self, "default_divergence") else self._usual_divergence()
            return Divergence(Constant(wanted * self.policy.score_unit))
        return make_schedule(self.step_size)

    def _usual_divergence(self) -> float:
        return self.default_divergence

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env must be a Gymnasium env, a VecEnv or an env id; got None")
        clean_options(self)
        self.stats_window_size = vars(self).pop("stats_window_size", self._stats_window_size)  # a keyword of `load`
        self._check_options()
        self._setup_lr_schedule()
        super().set_random_seed(self.seed)  # the networks' first weights come from torch's global generator
        with building_as(self._defaults_format):
            policy = self._make_policy()
        self.device = choose_device(self.device, self._automatic_device, policy)
        self.policy = policy.to(self.device)
        self._seed_generators(self.seed)
        self.rollout_buffer = self._make_buffer()

    def _check_options(self) -> None:
        """Refuse options that do not go together. It runs before each update too, since any of them may have changed."""

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed what SB3 seeds, and the model's own generators."""
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators(seed)

    def _seed_generators(self, seed: int | None) -> None:
        # `predict` has its own, so that an evaluation in a callback does not change the run.
        self.rng, self.policy.rng = make_generator(seed).spawn(2)

    @abstractmethod
    def _make_policy(self) -> ProjectionPolicy: ...

    def _instantiate_policy(self, **ours: Any) -> Any:
        """The policy, from ``policy_kwargs`` and the agent's own options for it."""
        if misplaced := [name for name in ours if name in self.policy_kwargs]:
            raise ValueError(f"{misplaced[0]} is an argument of {type(self).__name__}, not of policy_kwargs")
        arguments = self.policy_kwargs | ours
        return self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)

    def _make_buffer(self) -> MirrorRolloutBuffer:
        self._buffer_recipe = self._wanted_buffer()
        return (self.rollout_buffer_class or MirrorRolloutBuffer)(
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

    def _wanted_buffer(self) -> tuple[Any, ...]:
        return self.n_steps, self.n_envs, self.rollout_buffer_class, dict(self.rollout_buffer_kwargs)

    def _renew_buffer(self) -> MirrorRolloutBuffer:
        """The buffer for the next rollout, in line with the options as they now stand."""
        if self._wanted_buffer() != self._buffer_recipe:
            episode_steps, self.rollout_buffer = self.rollout_buffer.episode_steps, self._make_buffer()
            self.rollout_buffer.episode_steps[:] = episode_steps[: self.n_envs]
        self.rollout_buffer.gamma, self.rollout_buffer.gae_lambda = self.gamma, self.gae_lambda
        return self.rollout_buffer

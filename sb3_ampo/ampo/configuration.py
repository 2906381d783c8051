"""The options of the two neural agents, AMPO and MDPO."""

import math
from functools import partial
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ampo.ampo.defaults import AVERAGING_STEPS, Defaults, choose_defaults, sized_for
from sb3_ampo.ampo.evaluation import Backup
from sb3_ampo.ampo.policies import AMPOPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ampo.ampo.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from sb3_ampo.common.agent import MirrorDescentAlgorithm
from sb3_ampo.common.buffers import MirrorRolloutBuffer, bytes_per_step, check_memory
from sb3_ampo.common.configuration import check_schedule, forget_lr_schedule, share
from sb3_ampo.common.options import Option, is_given, refuse_unknown_arguments
from sb3_ampo.mirror_maps import MirrorMap, make_mirror_map
from sb3_ampo.mirror_maps.base import BuiltinMirrorMap
from sb3_ampo.parsing import flag, integer, number, split_choice
from sb3_ampo.schedules import ScheduleLike
from sb3_ampo.spaces.components import Bins

DEFAULT_ACTION_WEIGHTING = "mixture:0.1"


def uniform_share(action_weighting: str) -> float | None:
    """How much of v_t is uniform and not the policy; None for the taken actions."""
    match split_choice(str(action_weighting)):
        case ("taken", []):
            return None
        case ("policy", []):
            return 0.0
        case ("uniform", []):
            return 1.0
        case ("mixture", [share]):
            return number("x in action_weighting 'mixture:x'", share, high=1)
    raise ValueError(f"action_weighting must be 'taken', 'policy', 'uniform' or 'mixture:x'; got {action_weighting!r}")


def _check_weighting(name: str, weighting: str) -> str:
    uniform_share(weighting)
    return weighting


def _check_map(name: str, spec: str | MirrorMap) -> str | MirrorMap:
    """A built-in map is kept as its string, which outlives any change to our classes."""
    make_mirror_map(spec)
    return spec.spec if isinstance(spec, BuiltinMirrorMap) and type(spec).__module__.startswith("sb3_ampo.") else spec


def _give_map_to_policy(model: Any) -> None:
    model.policy.mirror_map = make_mirror_map(model.mirror_map)


def _check_gradient_norm(name: str, limit: Any) -> float:
    return limit if limit == math.inf else number(name, limit, above=True)


class NeuralConfiguration(MirrorDescentAlgorithm):
    """See ``AMPO`` for the arguments."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }
    default_rollout_size = 512
    default_divergence = 0.02
    policy: AMPOPolicy  # type: ignore[assignment]

    LITERAL: ClassVar[dict[str, Any]] = {
        "normalize_advantage": False,
        "advantage_clip": None,
        "baseline": False,
        "score_decay": 0.0,
        "replay_size": 0,
    }
    """The options under which the target is the paper's Q + ∇h(π)/η, on the latest rollout alone."""

    learning_rate: Any = Option(
        check_schedule, default=lambda model: model._defaults.learning_rate(model._steps_learned), on_change=forget_lr_schedule
    )
    gae_lambda: Any = Option(share, default=lambda model: model._defaults.gae_lambda)
    batch_size = Option[int](integer, default=lambda model: model._defaults.batch_size)
    n_epochs = Option[int](integer, default=lambda model: model._defaults.n_epochs)
    mirror_map = Option[str | MirrorMap](_check_map, on_change=_give_map_to_policy)
    score_decay = Option[float | None](share, default=lambda model: model._defaults.score_decay)
    advantage_clip = Option[float | None](partial(number, above=True), optional=True)
    doubly_robust = Option[bool | None](flag, optional=True)
    action_weighting = Option[str](_check_weighting)
    replay_size = Option[int | None](partial(integer, low=0), optional=True)
    max_grad_norm: Any = Option(_check_gradient_norm, optional=True)

    def __init__(
        self,
        policy: str | type[AMPOPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        *,
        mirror_map: str | MirrorMap = "entropy",
        step_size: ScheduleLike | None = None,
        ent_coef: float = 0.0,
        score_decay: float | None = None,
        normalize_advantage: bool = True,
        advantage_clip: float | None = 3.0,
        doubly_robust: bool | None = None,
        baseline: bool = True,
        action_weighting: str = DEFAULT_ACTION_WEIGHTING,
        state_weighting: str = "visits",
        replay_size: int | None = None,
        n_bins: Bins = None,
        max_grad_norm: float | None = None,
        rollout_buffer_class: type[MirrorRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        refuse_unknown_arguments(type(self), unknown)
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            step_size=step_size,
            ent_coef=ent_coef,
            normalize_advantage=normalize_advantage,
            baseline=baseline,
            state_weighting=state_weighting,
            n_bins=n_bins,
            max_grad_norm=max_grad_norm,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.mirror_map = mirror_map
        self.score_decay = score_decay
        self.advantage_clip = advantage_clip
        self.doubly_robust = doubly_robust
        self.action_weighting = action_weighting
        self.replay_size = replay_size
        if _init_setup_model:
            self._setup_model()

    def _check_options(self) -> None:
        if uniform_share(self.action_weighting) is None and self.doubly_robust:
            raise ValueError("doubly_robust=True needs a regression at every action, so action_weighting cannot be 'taken'")

    @property
    def _defaults(self) -> Defaults:
        defaults = choose_defaults(self.observation_space, self.action_space, self.policy_class, self._defaults_format)
        return sized_for(defaults, self.n_envs, self._steps_learned)

    def _usual_rollout_size(self) -> int:
        return self._defaults.rollout_size

    def _usual_divergence(self) -> float:
        return self._defaults.divergence(self._steps_learned)

    def _make_policy(self) -> AMPOPolicy:
        return self._instantiate_policy(mirror_map=self.mirror_map, n_bins=self.n_bins)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._replay_capacity()

    def _replay_capacity(self) -> int:
        kept = bytes_per_step(self.observation_space, self.policy.layout, stored=self._defaults_format >= 2)
        step_bytes = kept + 4 * math.prod(self.policy.state_shape)
        if self.replay_size is None:
            return min(self._defaults.replay_size, self._defaults.replay_bytes // step_bytes)
        check_memory(f"replay_size={self.replay_size:,}", self.replay_size * step_bytes)
        return self.replay_size

    def _critic_epochs(self) -> int:
        """Unless ``n_epochs`` is given, the critic works harder as there is more to replay."""
        return (
            self.n_epochs
            if is_given(self, "n_epochs")
            else round(self.n_epochs * self._defaults.critic_effort(self._steps_learned))
        )

    def _robustness(self) -> float:
        """The share of the critic's sampled error that goes into the target."""
        if self.doubly_robust is not None:
            return float(self.doubly_robust)
        plain = self._literal or uniform_share(self.action_weighting) is None
        return 0.0 if plain else self._defaults.robustness(self._steps_learned)

    @property
    def _literal(self) -> bool:
        """Whoever switches these off wants the paper's update, with nothing added."""
        return self.advantage_clip is None and not self.baseline

    def _backup(self) -> Backup:
        caution = 0.0 if self._literal else self._defaults.caution
        return Backup(self.gamma, self.gae_lambda, self.policy.critic.ratio_power(self._steps_learned), caution)

    def _kept_in_average(self, n_steps: int) -> float:
        """The share of the acting policy that outlasts an update on so many steps. A given step size is taken whole."""
        still = self.lr_schedule(self._current_progress_remaining) == 0
        if self.step_size is not None or self._literal or still or not self.policy.features_are_fixed:
            return 0.0
        return float(self._defaults.averaging(self._steps_learned) ** (n_steps / AVERAGING_STEPS))

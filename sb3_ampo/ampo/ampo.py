"""The AMPO agent."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from torch.nn import functional as F

from sb3_ampo.ampo.critic import Batch, evaluate, fit_critic, missed_advantages
from sb3_ampo.ampo.fitting import Fitter, in_chunks
from sb3_ampo.ampo.policies import AMPOPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ampo.ampo.replay import RecentRollouts
from sb3_ampo.common.algorithm import MirrorDescentAlgorithm
from sb3_ampo.common.buffers import MirrorRolloutBuffer, Transitions, bytes_per_step, check_memory
from sb3_ampo.common.observations import take, update_encoder
from sb3_ampo.common.saving import as_plain_data
from sb3_ampo.common.stepping import PolicyTable
from sb3_ampo.descent import score_target
from sb3_ampo.mirror_maps import MirrorMap
from sb3_ampo.parsing import flag, integer, number, split_choice
from sb3_ampo.schedules import ScheduleLike

DEFAULT_ACTION_WEIGHTING = "mixture:0.1"
# The scores start each fit close to their target, and the optimizer's noise would move the policy more than the step does.
SCORE_LEARNING_SHARE = 0.2
_DEFAULT_REPLAY_STEPS = 16_384
_DEFAULT_REPLAY_BYTES = 256 * 2**20


class AMPO(MirrorDescentAlgorithm):
    """Approximate Mirror Policy Optimization (Alfano, Yuan and Rebeschini, 2023).

    Arguments that are not listed mean what they do in SB3's PPO.

    :param learning_rate: the critic's; the score network gets a fifth of it
    :param n_steps: steps per env in a rollout. None shares 512 among the envs
    :param n_epochs: each network sees this many rollouts' worth of rows in an update
    :param gae_lambda: the λ of the critic's Retrace targets
    :param mirror_map: ``"entropy"``, ``"l2"``, ``"tsallis:q"``, ``"hyperbolic:b"``, or a ``MirrorMap``
    :param step_size: η, as a number, ``"lin_x"``, ``"geometric:start,ratio"``, ``"divergence:x"`` or an SB3 schedule.
        None is a divergence that suits the map
    :param ent_coef: regularises each step by the map's own h
    :param score_decay: the share of the old scores that each update drops
    :param normalize_advantage: divide Q by the advantages' spread
    :param advantage_clip: in units of the critic's own spread; None for no clipping
    :param doubly_robust: add the critic's sampled error to the target, which trades its bias for noise
    :param baseline: take per-state constants out of the target
    :param action_weighting: the regression's weights: ``"taken"``, ``"policy"``, ``"uniform"`` or ``"mixture:x"``
    :param state_weighting: ``"visits"``, or ``"discounted"`` by γ to the power of the step in the episode
    :param replay_size: steps of recent rollouts to keep. None is 16,384, or what fits in 256 MiB
    :param n_bins: grid points for each dimension of a Box action
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    algorithm_name = "AMPO"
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

    def __init__(
        self,
        policy: str | type[AMPOPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 3e-3,
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        mirror_map: str | MirrorMap = "entropy",
        step_size: ScheduleLike | None = None,
        ent_coef: float = 0.0,
        score_decay: float = 0.03,
        normalize_advantage: bool = True,
        advantage_clip: float | None = 3.0,
        doubly_robust: bool = False,
        baseline: bool = True,
        action_weighting: str = DEFAULT_ACTION_WEIGHTING,
        state_weighting: str = "visits",
        replay_size: int | None = None,
        n_bins: int | None = None,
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
        super().__init__(policy, env, locals())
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
        super()._check_options()
        self.batch_size = integer("batch_size", self.batch_size)
        self.n_epochs = integer("n_epochs", self.n_epochs)
        self.score_decay = number("score_decay", self.score_decay, high=1)
        self.doubly_robust = flag("doubly_robust", self.doubly_robust)
        if self.max_grad_norm not in (None, math.inf):
            self.max_grad_norm = number("max_grad_norm", self.max_grad_norm, above=True)
        if self.advantage_clip is not None:
            self.advantage_clip = number("advantage_clip", self.advantage_clip, above=True)
        if self.replay_size is not None:
            self.replay_size = integer("replay_size", self.replay_size, 0)
        self.mirror_map = as_plain_data(self.mirror_map)
        if uniform_share(self.action_weighting) is None and self.doubly_robust:
            raise ValueError("doubly_robust=True needs a regression at every action, so action_weighting cannot be 'taken'")

    def _make_policy(self) -> AMPOPolicy:
        return self._instantiate_policy(mirror_map=self.mirror_map, n_bins=self.n_bins)

    def _setup_model(self) -> None:
        super()._setup_model()
        step_bytes = bytes_per_step(self.observation_space, self.policy.layout)
        steps = (
            min(_DEFAULT_REPLAY_STEPS, _DEFAULT_REPLAY_BYTES // step_bytes) if self.replay_size is None else self.replay_size
        )
        check_memory(f"replay_size={steps:,}", steps * step_bytes)
        self._recent = RecentRollouts(steps // (self.n_steps * self.n_envs))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_recent"]

    def _evaluate_rollout(self, rollout: Transitions) -> None:
        transitions = self._recent.add_and_draw(rollout, self.n_epochs)
        weights = self._state_weights(transitions)
        self._batch = evaluate(self.policy, transitions, len(rollout), weights, self.gamma, self.gae_lambda)
        latest = slice(len(rollout))
        rollout.log_probs = transitions.log_probs[latest].clone()
        self.rollout_buffer.store_estimates(self._batch.values[latest], self._batch.returns[latest], rollout.log_probs)

    def _update(self) -> None:
        """Estimate Q^t, then regress the scores on ∇h(π^t) + ηQ^t. The projection happens when the policy acts."""
        batch, policy = self._batch, self.policy
        latest_returns = self.rollout_buffer.to_rows(self.rollout_buffer.returns)
        n_latest = len(latest_returns)
        batch.returns[:n_latest] = latest_returns  # a callback may have edited them
        self._update_learning_rate(policy.optimizer)
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        self._n_updates += self.n_epochs
        fitter = Fitter(policy.optimizer, self.n_epochs * n_latest, min(self.batch_size, n_latest), self.max_grad_norm)
        # At a zero step nothing that the scores depend on may move.
        still = self._scheduled_step() == 0 or learning_rate == 0
        if not still:
            update_encoder(policy.encoder, take(batch.transitions.observations, slice(n_latest)))

        frozen = still and policy.scores_follow_critic
        policy.set_training_mode(not frozen)  # batch normalisation learns without gradients
        value_loss = fit_critic(policy, batch, fitter, freeze_features=frozen)
        policy.set_training_mode(False)
        q_values, missed, spread, features = self._q_values(batch)
        update_learning_rate(policy.optimizer, SCORE_LEARNING_SHARE * learning_rate)
        # The sampled error is mostly noise that the fit averages out, so it has no say in the step size.
        self._take_step(batch.table, q_values, spread, partial(self._fit_scores, batch, q_values + missed, features, fitter))
        self.logger.record("train/value_loss", value_loss)

    def _q_values(self, batch: Batch) -> tuple[th.Tensor, th.Tensor | float, float, th.Tensor | None]:
        """The fitted critic's Q at every action, its sampled error, the advantages' spread, and any shared features."""
        policy, table = self.policy, batch.table
        keep_features = policy.scores_follow_critic

        def critic(obs: Any) -> tuple[th.Tensor, ...]:
            features = policy.critic_features(obs)
            return (*policy.critic_from(features), features) if keep_features else policy.critic_from(features)

        values, outputs, *features = in_chunks(critic, batch.transitions.observations)
        advantages = table.advantages(outputs)
        own_spread, spread = table.spread(advantages), table.advantage_spread(advantages, batch.returns - values)
        missed = missed_advantages(batch, advantages) if self.doubly_robust else 0.0
        if self.advantage_clip is not None:
            advantages = advantages.clamp(-self.advantage_clip * own_spread, self.advantage_clip * own_spread)
        q_values = advantages if self.baseline else table.only_legal(advantages + values[:, None, None])
        if self.normalize_advantage and spread > 0:
            q_values, missed, spread = q_values / spread, missed / spread, 1.0
        return q_values, missed, spread, features[0] if features else None

    def _fit_scores(
        self, batch: Batch, q_values: th.Tensor, features: th.Tensor | None, fitter: Fitter, step_size: float
    ) -> th.Tensor:
        """Fit the score network to its target, and return its new scores."""
        policy, table = self.policy, batch.table
        dual = table.dual
        if self.baseline:
            # Less the projection's shift, ∇h(π) is the old scores on the support: the network has nothing to relearn.
            dual = dual - (dual - table.scores).gather(-1, table.probabilities.argmax(-1, keepdim=True))
        targets = table.only_legal(score_target((1 - self.score_decay) * dual, q_values, step_size, self.ent_coef))
        weights = self._action_weights(table, batch.transitions) * table.state_weights[:, None, None]
        magnitude = math.sqrt((weights * targets.double() ** 2).sum().item() / policy.layout.n_components)
        policy.score_net.rescale(max(policy.score_unit, magnitude / 8), policy.score_net.offset)

        inputs = batch.transitions.observations if features is None else features
        extract = policy.score_features if features is None else lambda rows: rows
        loss, columns = self._score_loss(table, targets, weights)
        policy.set_training_mode(True)
        self.logger.record("train/loss", fitter.fit(lambda rows, *rest: loss(extract(rows), *rest), inputs, *columns))
        policy.set_training_mode(False)
        (scores,) = in_chunks(lambda rows: [policy.scores_from(extract(rows))], inputs)
        self.logger.record("train/regression_error", (weights * (scores - targets).double() ** 2).sum().item() / step_size**2)
        return scores

    def _score_loss(
        self, table: PolicyTable, targets: th.Tensor, weights: th.Tensor
    ) -> tuple[Callable[..., th.Tensor], list[Any]]:
        """The loss of a minibatch's features and of its rows of some columns, and those columns: least squares under v_t."""
        score_net = self.policy.score_net

        def loss(features: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> th.Tensor:
            return (F.mse_loss(score_net(features), targets, reduction="none") * weights).mean()

        return loss, [targets.flatten(1) / score_net.scale, weights.flatten(1) * len(weights) * self.policy.layout.width]

    def _action_weights(self, table: PolicyTable, transitions: Transitions) -> th.Tensor:
        """v_t(a | s)."""
        share = uniform_share(self.action_weighting)
        return table.taken(transitions.choices) if share is None else table.probabilities.lerp(table.uniform(), share)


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

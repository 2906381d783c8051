"""The NPGLogLinear agent."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ampo.common.agent import MirrorDescentAlgorithm, forget_lr_schedule
from sb3_ampo.common.buffers import MIN_STEPS_PER_ENV, MirrorRolloutBuffer, bytes_per_step, check_memory
from sb3_ampo.common.options import Option, check_schedule, share
from sb3_ampo.descent import score_target
from sb3_ampo.features import Features
from sb3_ampo.features.builtin import default_features, is_table
from sb3_ampo.learning.settings import TUNED
from sb3_ampo.learning.stepping import Request, Step
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.npg import defaults, oracles
from sb3_ampo.npg.design import condition_number
from sb3_ampo.npg.evaluation import Batch, QRegression
from sb3_ampo.npg.policies import LinearPolicy
from sb3_ampo.parsing import choice, integer, number
from sb3_ampo.schedules import Constant, ScheduleLike, make_schedule

_EVIDENCE: Any = TUNED["evidence"].discrete
_TD_DEFAULTS = {"learning_rate": 1.0, "batch_size": 32, "n_epochs": 10}
# No solved step adds more to a score, or a rare state's few samples would settle its policy for good.
_LARGEST_MOVE = 3.0
# The advantages' unit shrinks no faster than this, or a solved task's last small errors would make full steps.
_SIZE_KEPT = 0.85
# An update's cost follows the number of scores that it replays.
_DEFAULT_REPLAYED_SCORES = 2**19


def _for_td(name: str) -> Callable[[Any], Any]:
    return lambda model: _TD_DEFAULTS[name] if model.oracle == "td" else None


def _refuse_gradient_clipping(name: str, value: Any) -> None:
    raise ValueError(f"NPGLogLinear has no {name}: step_size sets the policy's step")


def _check_ent_coef(name: str, spec: ScheduleLike) -> ScheduleLike:
    checked, schedule = check_schedule(name, spec), make_schedule(spec, name)
    return schedule.value if isinstance(schedule, Constant) else checked


class NPGLogLinear(MirrorDescentAlgorithm):
    """Natural policy gradient with a log-linear policy (Alfano and Rebeschini, 2022): θ ← θ + ηŵ.

    Arguments that are not listed mean what they do in ``AMPO``. The default of an option that is None here depends
    on whether the features are a table.

    :param policy: ``"LinearPolicy"``
    :param features: ``"one_hot"``, ``"linear"``, ``"fourier:3"``, ``"rff:256"``, ``"zoomed_rff:256"``,
        ``"tiles:8,8"``, or a ``StateFeatures`` or ``JointFeatures`` object. None chooses by the observation space
    :param oracle: how ŵ is found: ``"least_squares"``, ``"lstd"`` or ``"td"``
    :param ridge: the penalty that keeps ``"least_squares"`` and ``"lstd"`` finite, against the mean squared error
    :param ent_coef: τ, as a number or a schedule
    :param replay_size: steps of earlier rollouts on which ŵ is fitted too
    :param stray_share: for a table, the probability that the bound on its gaps leaves to all but the best action; 0 is off
    :param baseline: fit Q as V(s) + wᵀ(x(s, a) − E_π x); if false, as the paper's wᵀx(s, a)
    :param first_action: ``"uniform"`` draws each episode's first action uniformly, and not from the ``"policy"``
    :param learning_rate: for ``"td"`` only, relative to the features' squared norm (1.0)
    :param batch_size: for ``"td"`` only (32)
    :param n_epochs: for ``"td"`` only (10)
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"LinearPolicy": LinearPolicy}
    algorithm_name = "NPGLogLinear"
    policy: LinearPolicy

    features = Option[str | Features | None](fixed=True)
    oracle = Option[str](partial(choice, known=oracles.ORACLES))
    ridge = Option[float | None](
        partial(number, above=True), default=lambda model: None if model.oracle == "td" else model._defaults.ridge
    )
    stray_share = Option[float](share, default=lambda model: model._defaults.stray_share)
    learning_rate: Any = Option(check_schedule, default=_for_td("learning_rate"), apply=forget_lr_schedule)
    gamma: Any = Option(share, default=lambda model: model._defaults.gamma)
    ent_coef: Any = Option(_check_ent_coef, default=lambda model: model._default_ent_coef())
    replay_size = Option[int](partial(integer, low=0), default=lambda model: model._default_replay_size())
    first_action: Any = Option(partial(choice, known=("policy", "uniform")))
    batch_size = Option[int](integer, default=_for_td("batch_size"))
    n_epochs = Option[int](integer, default=_for_td("n_epochs"))
    max_grad_norm: Any = Option(_refuse_gradient_clipping, optional=True)

    LITERAL: ClassVar[dict[str, Any]] = {
        "normalize_advantage": False,
        "baseline": False,
        "ent_coef": 0.0,
        "replay_size": 0,
        "stray_share": 0.0,
        "state_weighting": "discounted",
        "first_action": "uniform",
    }
    """The options under which ŵ fits Q itself under d_ρ, as in the paper."""

    def __init__(
        self,
        policy: str | type[LinearPolicy],
        env: GymEnv | str | None,
        *,
        features: str | Features | None = None,
        oracle: str = "least_squares",
        step_size: ScheduleLike | None = None,
        n_steps: int | None = None,
        gamma: float | None = None,
        gae_lambda: float = 0.8,
        ridge: float | None = None,
        ent_coef: ScheduleLike | None = None,
        replay_size: int | None = None,
        stray_share: float | None = None,
        normalize_advantage: bool = True,
        baseline: bool = True,
        state_weighting: str = "visits",
        first_action: str = "policy",
        n_bins: int | None = None,
        learning_rate: ScheduleLike | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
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

    def _check_options(self) -> None:
        for name in ["ridge"] if self.oracle == "td" else _TD_DEFAULTS:
            if getattr(self, name):  # a learning rate of 0 passes: the Zoo loads every model with it
                raise ValueError(f"{name} has no effect with oracle={self.oracle!r}; step_size sets the policy's step")
        if self.stray_share and not is_table(self.features):
            raise ValueError("stray_share needs features='one_hot', where each state has scores of its own")
        step_bytes = 8 * self.policy.numbers_per_step
        check_memory(f"n_steps={self.n_steps:,} with these features", step_bytes * self.n_steps * self.n_envs)
        step_bytes += bytes_per_step(self.observation_space, self.policy.layout)
        check_memory(f"replay_size={self.replay_size:,}", step_bytes * self.replay_size)

    @property
    def _defaults(self) -> defaults.Defaults:
        return defaults.TABLE if is_table(self.features) else defaults.GENERAL

    def _default_n_steps(self) -> int:
        return max(self._defaults.rollout_size // self.n_envs, MIN_STEPS_PER_ENV)

    def _replay_capacity(self) -> int:
        return self.replay_size

    def _default_ent_coef(self) -> float:
        # The early, large values are meant for advantages of size 1.
        return self._defaults.ent_coef(self._current_progress_remaining if self.normalize_advantage else 0.0)

    def _default_replay_size(self) -> int:
        if self.oracle == "td":  # its minibatches would take as many times longer
            return 0
        n_steps = self._defaults.replayed_rollouts * self.n_steps * self.n_envs
        return min(n_steps, _DEFAULT_REPLAYED_SCORES // self.policy.layout.real.numel())

    def lr_schedule(self, progress_remaining: float) -> float:
        return 0.0 if self.learning_rate is None else super().lr_schedule(progress_remaining)

    def _make_policy(self) -> LinearPolicy:
        if self.features is None:  # saved by name, in case the default changes
            self.features = default_features(self.observation_space, rescaled=self._normalizes_observations())
        return self._instantiate_policy(features=self.features, n_bins=self.n_bins)

    @th.no_grad()
    def _update(self, rollout: Transitions) -> None:
        """Ask the oracle for ŵ, then take the step θ ← θ + ηŵ."""
        policy = self.policy
        request = self.steps.request(self._step_schedule(defaults.DIVERGENCE), self._current_progress_remaining)
        batch, returns, edits = self._draw_batch(rollout, may_adapt=request.amount > 0)  # π^t
        contradiction = batch.contradiction(returns, len(rollout))
        returns = self._fit_q(QRegression.of(batch, self.baseline, edits), returns + edits)  # ŵ
        step, unit = self._choose_step(request, batch, returns)  # η_t
        if step.size > 0:
            ent_coef = make_schedule(self.ent_coef, "ent_coef")(self._current_progress_remaining, self.steps.n_iterations)
            policy.theta.copy_(score_target(policy.theta, policy.q_weights / unit, step.size, ent_coef))
            if self.stray_share:
                batch.bound_gaps(self.stray_share * self.steps.trust)
        new_scores = batch.scores() if step.size > 0 else batch.table.scores
        self.steps.review(self.logger, step, batch.table, new_scores)
        self.replay.forget(contradiction**3)
        self._n_updates += 1

    @th.no_grad()
    def _estimate(self, rollout: Transitions) -> Estimates:
        return self._evaluate(rollout).estimates()

    def _evaluate(self, transitions: Transitions) -> Batch:
        weights = transitions.state_weights(self.state_weighting, self.gamma)
        return Batch(self.policy, transitions, weights, self.gamma, self.gae_lambda)

    def _draw_batch(self, rollout: Transitions, may_adapt: bool) -> tuple[Batch, th.Tensor, th.Tensor]:
        """The rollout and the replay, their returns under the last estimates, and what a callback added to those."""
        batch = self._evaluate(rollout)
        estimates = batch.estimates()
        edits = self.rollout_buffer.settle(estimates) - estimates.returns
        if self.steps.trust < 1:
            predicted = (batch.table.contrast(rollout.choices) * batch.current_q_values()).sum((1, 2))
            self.steps.weigh(predicted, estimates.returns - estimates.values, _EVIDENCE)
        if may_adapt and self.policy.adapt_features(rollout.observations):
            batch.refit_to_new_features()
        rollout.log_probs[:] = estimates.log_probs
        drawn = self.replay.draw(rollout, self.replay_size, self.rng)
        if len(drawn) == len(rollout):
            return batch, estimates.returns, edits
        batch = self._evaluate(drawn)
        return batch, batch.retrace(), th.nn.functional.pad(edits, (0, len(drawn) - len(rollout)))

    def _fit_q(self, regression: QRegression, first_returns: th.Tensor) -> th.Tensor:
        """Put ŵ in the policy's ``q_weights``, renew V, and give the returns that they fit."""
        problem, ridge = regression.problem(), self.ridge or self._defaults.ridge
        if self.oracle == "least_squares":
            returns = first_returns.cpu().numpy()
            solution = oracles.least_squares(problem.design, returns, problem.row_weights, problem.start, ridge)
        else:
            solution = oracles.lstd(problem, ridge) if self.oracle == "lstd" else self._td(problem)
            returns = problem.returns(solution)
        regression.store(solution, ridge)
        errors = problem.design.apply(solution) - returns
        self.logger.record("train/regression_error", float(problem.row_weights @ errors**2))
        self.logger.record("train/condition_number", condition_number(problem.design.blocks[0], ridge))
        return th.as_tensor(returns, device=self.device)

    def _td(self, problem: oracles.Evaluation) -> np.ndarray:
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        self.logger.record("train/learning_rate", learning_rate)
        return oracles.td(problem, learning_rate, self.batch_size, self.n_epochs, self.rng)

    def _choose_step(self, request: Request, batch: Batch, returns: th.Tensor) -> tuple[Step, float]:
        """η, and the unit of the advantages that it multiplies."""
        old, q_values = batch.table, batch.current_q_values()
        spread = old.advantage_spread(q_values, returns - batch.current_values())
        spread = self.policy.advantage_size.mul_(_SIZE_KEPT).clamp_(min=spread).item()
        unit = spread if self.normalize_advantage and spread > 0 else 1.0
        # Advantages cannot be clipped here, so those of actions that the policy has given up bound the step too.
        advantages = old.advantages(q_values).double()
        widest = max(spread, math.sqrt(old.mean(old.uniform() * advantages**2)), advantages.abs().max().item() / _LARGEST_MOVE)
        # With no spread there is no unit: a step sized for rounding errors would let `ent_coef` erase θ.
        return self.steps.choose(request, old, q_values / unit, widest / unit if spread > 0 else 0.0), unit

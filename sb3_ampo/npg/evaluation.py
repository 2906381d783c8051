"""Policy evaluation with linear features: a batch's returns, and the regression that an oracle solves."""

from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_ampo.common.overrides import overrides
from sb3_ampo.features.base import Active
from sb3_ampo.learning.heads import TableHead, policy_at
from sb3_ampo.learning.heads.exploration import bound_gaps
from sb3_ampo.learning.replay import contradiction
from sb3_ampo.learning.transitions import LEAST_LOG_PROB, Estimates, Transitions
from sb3_ampo.npg import oracles
from sb3_ampo.npg.design import Block, Design
from sb3_ampo.npg.policies import LinearPolicy, combine
from sb3_ampo.returns import lambda_returns, retrace_cuts

_REFIT_RIDGE = 1e-6
_REFIT_ROUNDS = 3  # an oracle's solve stops at the size of sampling noise, of which a refit has none


class Batch:
    """Transitions, with their features, π^t and the last V. The latest rollout comes first, and any replay follows."""

    def __init__(
        self, policy: LinearPolicy, transitions: Transitions, state_weights: th.Tensor, gamma: float, gae_lambda: float
    ) -> None:
        self.policy, self.transitions = policy, transitions
        self.features, self.value_features = policy.encode(transitions.observations)
        self.table: TableHead = policy_at(policy, self.scores(), transitions.legal, state_weights)
        self.row_weights = state_weights.double().cpu().numpy()
        self.log_probs = self.table.log_prob(transitions.choices).clamp(min=LEAST_LOG_PROB)
        self.values = self.current_values()
        self.final_values = (
            policy.predict_values(transitions.final_observations)[:, 0] if transitions.cut_short.any() else self.values[:0]
        )
        self.discounts, self.traces = gamma * ~transitions.terminated, gae_lambda * transitions.continues

    def scores(self) -> th.Tensor:
        """Under the policy's weights as they are now."""
        if overrides(self.policy, "scores"):
            return self.policy.scores(self.transitions.observations)
        return self.policy.scores_from(self.features, self.policy.theta)

    def current_values(self) -> th.Tensor:
        return combine(self.value_features, self.policy.value_weights)[:, 0]

    def current_q_values(self) -> th.Tensor:
        """ŵᵀx of every action, which is Q up to a constant for each state."""
        return self.table.only_legal(self.policy.scores_from(self.features, self.policy.q_weights))

    def estimates(self) -> Estimates:
        return Estimates(self.values, self.returns(self.values, self.values), self.log_probs)

    def returns(self, q_taken: th.Tensor, values: th.Tensor) -> th.Tensor:
        """The λ-returns that bootstrap from these estimates of each row."""
        following = self.transitions.following(values, self.final_values.to(values))
        return lambda_returns(self.transitions.rewards, self.discounts, following, q_taken, self.traces)

    def retrace(self) -> th.Tensor:
        """Cut each trace by min(1, π/μ) from now on, as replayed rows need, and give the returns under the last Q."""
        self.traces = self.traces * retrace_cuts(self.log_probs - self.transitions.log_probs)
        return self.returns(self.q_taken(), self.values)

    def q_taken(self) -> th.Tensor:
        return self.values + (self.table.contrast(self.transitions.choices) * self.current_q_values()).sum((1, 2))

    def contradiction(self, returns: th.Tensor, n_latest: int) -> float:
        """How far the latest rollout contradicts the oldest replayed rows. Over all of them the last fit's errors cancel."""
        if len(returns) == n_latest:
            return 0.0
        states = self.value_features.indices if isinstance(self.value_features, Active) else self.value_features
        keys = th.cat([states[: 2 * n_latest].double(), self.transitions.choices[: 2 * n_latest].double()], 1)
        return contradiction(keys, (returns - self.q_taken())[: 2 * n_latest], n_latest)

    def value_block(self) -> Block:
        return Block.of(self.value_features, th.ones_like(self.values[:, None]))

    def action_block(self, mix: th.Tensor) -> Block:
        """Rows Σₐ mix(a)·x(s, a)."""
        return Block.of(self.features, self.policy.layout.flatten(mix) if self.policy.features.joint else mix.flatten(1))

    def bound_gaps(self, stray_share: float) -> None:
        """Lift a table's scores, on the states of this batch, so that an action which was given up can come back."""
        theta, states = self.policy.theta, self.features.indices[:, 0]
        scores = theta[states].reshape(self.table.scores.shape)
        lifted = bound_gaps(self.table, scores, self.table.widest_gap(stray_share))
        lifted = lifted if self.table.legal is None else th.where(self.table.legal, lifted, scores)
        theta.scatter_reduce_(0, states[:, None].expand(-1, theta.shape[1]), lifted.flatten(1), "mean", include_self=False)

    def refit_to_new_features(self) -> None:
        """After the features' scaling has changed, find the weights that keep the policy, V and Q as they were."""
        policy, q_values = self.policy, self.policy.scores_from(self.features, self.policy.q_weights)
        self.features, self.value_features = policy.encode(self.transitions.observations)
        block = self.value_block()
        pairs = [
            (policy.value_weights, self.values[:, None]),
            (policy.theta.detach(), self.table.scores),
            (policy.q_weights, q_values),
        ]
        for weights, kept in pairs * _REFIT_ROUNDS:
            for column, targets in zip(weights.T, kept.flatten(1).T, strict=True):
                self.regress(block, column[:, None], targets.cpu().numpy(), _REFIT_RIDGE)

    def regress(self, block: Block, weights: th.Tensor, targets: np.ndarray, ridge: float) -> None:
        block.write(weights, oracles.least_squares(Design([block]), targets, self.row_weights, block.read(weights), ridge))


@dataclass
class QRegression:
    """Q(s, a) as a linear function of some of the policy's weights."""

    batch: Batch
    design: Design  # from the weights to Q at the action taken
    weights: list[th.Tensor]  # one for each block
    expectation: Block  # from the first block's weights to V
    edits: th.Tensor  # what a callback added to the returns

    @classmethod
    def of(cls, batch: Batch, baseline: bool, edits: th.Tensor) -> "QRegression":
        """With a baseline, Q = V(s) + wᵀ(x(s, a) − E_π x). Without, Q = wᵀx(s, a)."""
        policy, table = batch.policy, batch.table
        taken = table.taken(batch.transitions.choices)
        if not baseline:
            design = Design([batch.action_block(taken)])
            return cls(batch, design, [policy.q_weights], batch.action_block(table.probabilities), edits)
        policy.q_weights.zero_()  # advantages shrink toward zero, and V toward its last estimate
        blocks = [batch.value_block(), batch.action_block(taken - table.probabilities)]
        return cls(batch, Design(blocks), [policy.value_weights, policy.q_weights], blocks[0], edits)

    def problem(self) -> oracles.Evaluation:
        start = np.concatenate([block.read(part) for block, part in zip(self.design.blocks, self.weights, strict=True)])
        return oracles.Evaluation(self.design, self.batch.row_weights, start, self.returns)

    def returns(self, solution: np.ndarray) -> np.ndarray:
        estimates = self.design.apply(solution), self.expectation.apply(self.design.split(solution)[0])
        on_device = (th.as_tensor(array, device=self.edits.device).double() for array in estimates)
        return (self.batch.returns(*on_device) + self.edits).cpu().numpy()

    def store(self, solution: np.ndarray, ridge: float) -> None:
        """Put ŵ in the policy's ``q_weights``, and renew V."""
        batch = self.batch
        for block, weights, part in zip(self.design.blocks, self.weights, self.design.split(solution), strict=True):
            block.write(weights, part)
        if len(self.weights) == 1:  # V is fitted on its own, since E_π Q needs a mask, which a truncated state has lost
            batch.regress(batch.value_block(), batch.policy.value_weights, self.expectation.apply(solution), ridge)

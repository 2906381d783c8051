"""A policy on a batch of states, and the sums over it that an update needs."""

import math
from dataclasses import dataclass

import torch as th

from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.spaces.actions import ActionLayout, as_columns


@dataclass
class PolicyTable:
    """A policy on a batch of states. Tensors are tables of the ``layout``, but for ``state_weights``."""

    scores: th.Tensor
    probabilities: th.Tensor
    dual: th.Tensor  # ∇h(π)
    legal: th.Tensor | None
    state_weights: th.Tensor  # (rows,), summing to 1
    layout: ActionLayout

    @classmethod
    def of(
        cls, policy: ProjectionPolicy, scores: th.Tensor, legal: th.Tensor | None, state_weights: th.Tensor
    ) -> "PolicyTable":
        legal = policy.legal_or_padding(legal)
        legal = None if legal is None else legal.expand_as(scores)
        probabilities, dual = policy.layout.each(policy.mirror_map.project_with_dual, scores, legal)
        return cls(scores, probabilities, dual, legal, state_weights, policy.layout)

    def rows(self, rows: th.Tensor | slice) -> "PolicyTable":
        weights, legal = self.state_weights[rows], None if self.legal is None else self.legal[rows]
        return PolicyTable(
            self.scores[rows], self.probabilities[rows], self.dual[rows], legal, weights / weights.sum(), self.layout
        )

    def mean(self, per_state: th.Tensor) -> float:
        """The weighted mean over states, of the sum over any other axes."""
        return (self.state_weights.double() @ per_state.double().reshape(len(per_state), -1)).sum().item()

    def entropy(self, probabilities: th.Tensor) -> float:
        """Shannon's, of any policy on these states."""
        return -self.mean(th.xlogy(probabilities, probabilities))

    def only_legal(self, values: th.Tensor) -> th.Tensor:
        return values if self.legal is None else values.masked_fill(~self.legal, 0.0)

    def advantages(self, q_values: th.Tensor) -> th.Tensor:
        return self.only_legal(self.layout.each(lambda q, p: q - (p * q).sum(-1, keepdim=True), q_values, self.probabilities))

    def spread(self, advantages: th.Tensor) -> float:
        """Their root mean square, under the policy mixed with a little of the uniform one."""
        return math.sqrt(self.mean(self.probabilities.lerp(self.uniform(), 0.1) * advantages.double() ** 2))

    def advantage_spread(self, q_values: th.Tensor, sampled_advantages: th.Tensor) -> float:
        """The unit of normalised advantages: the geometric mean of the critic's spread and that of the returns about V.

        The first alone would make a full step out of a critic that has learned nothing but noise. The second alone
        would make no step while the critic's advantages are still small.
        """
        sampled_spread = math.sqrt(self.mean(sampled_advantages.double() ** 2))
        return math.sqrt(self.spread(self.advantages(q_values)) * sampled_spread)

    def uniform(self) -> th.Tensor:
        allowed = self.only_legal(th.ones_like(self.probabilities))
        return self.layout.each(lambda table: table / table.sum(-1, keepdim=True), allowed)

    def share_with_a_choice(self) -> float:
        """Of the states, by weight: those where some component has more than one legal choice."""
        if self.legal is None:
            return 1.0
        uniform = self.uniform()
        return self.mean(((uniform > 0) & (uniform < 1)).flatten(1).any(1))

    def taken(self, choices: th.Tensor) -> th.Tensor:
        return one_hot(choices, self.probabilities)


def one_hot(choices: th.Tensor, like: th.Tensor) -> th.Tensor:
    """The choices (rows, n_components), in the shape of the probabilities."""
    return th.zeros_like(like).scatter_(-1, as_columns(choices, like), 1.0)

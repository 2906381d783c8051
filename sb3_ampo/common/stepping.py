"""How far an update moves the policy: advantage scaling, the step size, and the movement that resulted."""

import math
from dataclasses import dataclass

import torch as th
from stable_baselines3.common.logger import Logger

from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.descent import step_for_divergence
from sb3_ampo.mirror_maps import Entropy

# The divergence moved is noisy, so the correction follows it slowly and within limits.
_CORRECTION_RATE = 0.25
_MAX_CORRECTION = 4.0


@dataclass
class PolicyTable:
    """A policy on a batch of states. Tensors are (rows, n_components, width), but for ``state_weights``."""

    scores: th.Tensor
    probabilities: th.Tensor
    dual: th.Tensor  # ∇h(π)
    legal: th.Tensor | None
    state_weights: th.Tensor  # (rows,), summing to 1

    @classmethod
    def of(
        cls, policy: ProjectionPolicy, scores: th.Tensor, legal: th.Tensor | None, state_weights: th.Tensor
    ) -> "PolicyTable":
        legal = policy.legal_or_padding(legal)
        legal = None if legal is None else legal.expand_as(scores)
        return cls(scores, *policy.mirror_map.project_with_dual(scores, legal), legal, state_weights)

    def mean(self, per_state: th.Tensor) -> float:
        """The weighted mean over states, of the sum over any other axes."""
        return (self.state_weights.double() @ per_state.double().reshape(len(per_state), -1)).sum().item()

    def only_legal(self, values: th.Tensor) -> th.Tensor:
        return values if self.legal is None else values.masked_fill(~self.legal, 0.0)

    def advantages(self, q_values: th.Tensor) -> th.Tensor:
        return self.only_legal(q_values - (self.probabilities * q_values).sum(-1, keepdim=True))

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
        return allowed / allowed.sum(-1, keepdim=True)

    def taken(self, choices: th.Tensor) -> th.Tensor:
        """The choices (rows, n_components), one-hot."""
        return th.zeros_like(self.probabilities).scatter_(-1, choices.unsqueeze(-1), 1.0)


def log_movement(logger: Logger, policy: ProjectionPolicy, old: PolicyTable, new_scores: th.Tensor) -> float:
    """Log what the update did to the policy, and return the divergence moved."""
    new = PolicyTable.of(policy, new_scores, old.legal, old.state_weights)
    after, before = new.probabilities.double(), old.probabilities.double()
    moved = max(old.mean(policy.mirror_map.divergence(after, before, old.dual.double())), 0.0)
    entropy = -old.mean(th.xlogy(new.probabilities, new.probabilities))
    # Sparse maps can make the true KL infinite, so there its logarithms are floored.
    kl = moved if type(policy.mirror_map) is Entropy else old.mean(after * ((after + 1e-8) / (before + 1e-8)).log())
    logger.record("train/divergence", moved)
    logger.record("train/approx_kl", kl)
    logger.record("train/entropy", entropy)
    logger.record("train/entropy_loss", -entropy)
    logger.record("train/support_size", old.mean(new.probabilities > 0) / policy.layout.n_components)
    return moved


@dataclass
class DivergenceStep:
    """The η for a wanted divergence: a second-order estimate, times a correction learned from earlier updates."""

    size: float
    wanted: float
    correction: float
    capped: bool

    @classmethod
    def solve(
        cls, policy: ProjectionPolicy, table: PolicyTable, q_values: th.Tensor, wanted: float, correction: float, cap: float
    ) -> "DivergenceStep":
        size = correction * step_for_divergence(policy.mirror_map, table.probabilities, q_values, table.state_weights, wanted)
        return cls(min(size, cap), wanted, correction, size > cap)

    def next_correction(self, moved: float) -> float:
        if moved == 0 or self.wanted == 0 or (self.capped and moved < self.wanted):
            return self.correction  # a larger correction would not have moved the policy further
        correction = self.correction * math.pow(self.wanted / moved, _CORRECTION_RATE)
        return min(max(correction, 1 / _MAX_CORRECTION), _MAX_CORRECTION)

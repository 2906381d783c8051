"""Scores that are a parabola in each entry of a Box action. Under ``entropy`` they project to a Gaussian."""

import math
from dataclasses import dataclass

import torch as th

from sb3_ampo.learning.heads.base import MAX_IMPORTANCE_WEIGHT, Head, QEstimate
from sb3_ampo.learning.settings import Settings
from sb3_ampo.schedules import MAX_STEP_SIZE

FIRST_DEVIATION = 0.7
_DEVIATIONS = (1e-3, 1.0)  # the least and the most, in extents
_OVERSHOOT = 0.5  # deviations by which the mean may pass a bound, so that the greedy action can rest on it
_NARROWEST = 2.5  # times by which a state's σ may lie below its entry's typical one
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@dataclass
class GaussianHead(Head):
    """Scores hold each entry's μ and log σ. Q holds its mean slope b and curvature k in ε = (a − μ)/σ: Q ≈ bε + kε²/2."""

    extent: th.Tensor  # for each entry, how far from the centre the policy has had use for actions

    @property
    def mu(self) -> th.Tensor:
        return self.scores[..., 0]

    @property
    def sigma(self) -> th.Tensor:
        return self.scores[..., 1].exp()

    def log_prob(self, choices: th.Tensor) -> th.Tensor:
        return -(((choices - self.mu) / self.sigma) ** 2 / 2 + self.scores[..., 1] + _HALF_LOG_TAU).sum(1)

    def contrast(self, choices: th.Tensor) -> th.Tensor:
        noise = (choices - self.mu) / self.sigma
        return th.stack([noise, (noise**2 - 1) / 2], -1)

    def advantages(self, q_values: th.Tensor, values: th.Tensor | None = None) -> th.Tensor:
        return q_values  # a parabola's constant is no part of the scores

    def spread(self, advantages: th.Tensor) -> float:
        return math.sqrt(self.mean(advantages.double() ** 2 * advantages.new_tensor([1.0, 0.5])))

    def sampled_q(self, choices: th.Tensor, errors: th.Tensor, ratios: th.Tensor) -> th.Tensor:
        """By Stein's lemma."""
        weighted = errors * ratios.clamp(max=MAX_IMPORTANCE_WEIGHT)
        return self.contrast(choices) * errors.new_tensor([1.0, 2.0]) * weighted[:, None, None]

    def step_for(self, q_values: th.Tensor, divergence: float) -> float:
        spread = self.spread(q_values)
        return min(math.sqrt(2 * divergence) / spread, MAX_STEP_SIZE) if spread > 0 else MAX_STEP_SIZE

    def score_unit(self) -> float:
        return 1.0

    def target(self, q: QEstimate, step_size: float, s: Settings) -> tuple[th.Tensor, float]:
        slope, curvature = (step_size * (q.values + q.sampled_error)).unbind(-1)
        # The precision is multiplied by 1 − ηk. Where Q is convex that could pass 0, so there it is divided by 1 + ηk.
        gain = curvature.abs().log1p()
        mu = self.mu + self.sigma * slope / (1 + (-curvature).clamp(min=0))
        log_sigma = self.scores[..., 1] + (curvature.sign() * gain + math.log1p(step_size * s.ent_coef)) / 2
        if s.score_decay is None:
            # Each entry has its own floor, or one that the env ignores would take the others' share.
            shortfall = (s.entropy_floor * self.extent).log() - self.state_weights @ log_sigma
            widening = shortfall.clamp(max=_widening(s.max_decay)).clamp(min=_widening(q.least_decay))
        else:
            widening = th.full_like(self.extent, _widening(s.score_decay))
        log_sigma = (self._not_too_narrow(log_sigma) + widening).clamp(*((limit * self.extent).log() for limit in _DEVIATIONS))
        margin = _OVERSHOOT * log_sigma.exp()
        targets = th.stack([mu.clamp(self.layout.low - margin, self.layout.high + margin), log_sigma], -1)
        return targets, -math.expm1(-2 * widening.mean().item())

    def _not_too_narrow(self, log_sigma: th.Tensor) -> th.Tensor:
        """A few states whose σ has run away would take over the regression, and stall the optimizer for long."""
        return log_sigma.maximum(self.state_weights @ log_sigma - math.log(_NARROWEST))

    def network_scale(self, targets: th.Tensor) -> th.Tensor:
        """The extent for μ. It grows with the size of the means, up to half of the range.

        Any larger multiple could run away: a policy that undoes its own noise has means of about the size of σ.
        """
        size = self.state_weights @ targets[..., 0].abs()
        extent = size.minimum(self.layout.half_range).maximum(self.extent)
        return th.stack([extent, th.ones_like(extent)], -1).ravel()

    def regression_weights(self, choices: th.Tensor, s: Settings) -> th.Tensor:
        """The Fisher information, which is the parabolas' squared distance under π^t."""
        return th.stack([(self.extent / self._not_too_narrow(self.scores[..., 1]).exp()) ** 2, th.full_like(self.mu, 2.0)], -1)

    def surrogate(self, scores: th.Tensor, targets: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        return _kl(scores, targets).sum(1)

    def cloning_gradient(self, choices: th.Tensor) -> th.Tensor:
        """Least squares for μ, so that no state is given up as noise, and the likelihood for σ."""
        error = self.mu - choices.clamp(self.layout.low, self.layout.high)
        spread = (error**2 + (0.05 * self.extent) ** 2) / self.sigma**2  # a little, so that the critic sees other actions
        return th.stack([error / self.extent**2, 0.05 * (1 - spread).clamp(min=-10)], -1)

    def movement(self, new_scores: th.Tensor) -> dict[str, float]:
        moved, log_sigma = self.mean(_kl(new_scores, self.scores)), new_scores[..., 1] + self.layout.unit.log()
        deviation = self.mean(log_sigma.exp()) / self.layout.n_components
        return {
            "divergence": moved,
            "approx_kl": moved,
            "entropy": self.mean(log_sigma + _HALF_LOG_TAU + 0.5),
            "std": deviation,
        }


def _widening(decay: float) -> float:
    """The rise of log σ when the scores shrink by this share."""
    return -math.log1p(-min(decay, 1 - 1e-9)) / 2


def _kl(first: th.Tensor, second: th.Tensor) -> th.Tensor:
    """KL(first ‖ second) for each entry, from scores."""
    shift, widening = (first - second).unbind(-1)
    return ((2 * widening).expm1() + (shift / second[..., 1].exp()) ** 2) / 2 - widening

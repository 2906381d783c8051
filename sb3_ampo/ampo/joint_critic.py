"""A critic for Box actions that takes the whole action as an input, and so can say that joints must move together."""

from collections.abc import Callable

import numpy as np
import torch as th
from torch import nn

from sb3_ampo.ampo.critic import BackupValues, Critic
from sb3_ampo.ampo.defaults import Glide
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.randomness import uniform_like
from sb3_ampo.spaces.actions import ActionLayout, sample_choices

# Actions enter on [−2, 2], so that they vary about as much as the standardised observations beside them.
_HALF_RANGE = 2.0
_LAST_UNIFORM = 1 - 2**-24  # the largest float32 draw


class JointCritic(Critic):
    """Q(s, a), with each component's bins spread evenly over one input."""

    positions: th.Tensor
    # The whole product over components would cut every trace of older data at once. A young critic needs the longest traces.
    ratio_power = Glide(0, 0.2, 30_000)

    def __init__(
        self, n_features: int, layout: ActionLayout, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__(n_features + layout.n_components, 1, widths, activation, layer_norm)
        spacing = 2 * _HALF_RANGE / (layout.real.sum(1, keepdim=True) - 1).clamp(min=1)
        self.register_buffer("positions", th.arange(layout.width) * spacing - _HALF_RANGE, persistent=False)

    def describe(self, probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
        return self.positions.T.gather(0, choices)

    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return th.cat([features, actions], 1), th.ones_like(actions[:, :1])

    def _q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.normalised_q(features, actions) * self.scale + self.offset

    def q_taken(self, features: th.Tensor, choices: th.Tensor) -> th.Tensor:
        return in_chunks(self._q, features, self.positions.T.gather(0, choices))

    def _mean_action(self, probabilities: th.Tensor) -> th.Tensor:
        return (probabilities * self.positions).sum(-1)

    def state_values(self, features: th.Tensor, probabilities: Callable[[], th.Tensor]) -> th.Tensor:
        """Q at the mean action, which needs no draw."""
        return self._q(features, self._mean_action(probabilities()))

    def backup_values(
        self, features: th.Tensor, probabilities: th.Tensor, choices: th.Tensor, rng: np.random.Generator
    ) -> BackupValues:
        """V is Q's mean over an antithetic pair of draws from π, in which the noise of Q's slope cancels."""
        uniforms = uniform_like(probabilities[..., :1], rng)
        draws = [sample_choices(probabilities, side) for side in (uniforms, _LAST_UNIFORM - uniforms)]
        first, second = (self.q_taken(features, draw) for draw in draws)
        return BackupValues((first + second) / 2, self.q_taken(features[: len(choices)], choices), (first - second).abs() / 2)

    def action_values(
        self, features: th.Tensor, probabilities: th.Tensor, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """Each component's Q as a parabola, through Q's gradients at two opposite corners of the policy's spread.

        For a quadratic Q this is, on average over the corners, the mean of Q over the other components. It takes two
        passes however many components and bins there are.
        """
        mean = self._mean_action(probabilities)
        variance = (probabilities * (self.positions - mean.unsqueeze(-1)) ** 2).sum(-1)
        half_bin = (self.positions[:, 1] - self.positions[:, 0]) / 2  # so that a settled policy still sees its neighbours
        reach = (variance + half_bin**2).sqrt() * th.where(uniform_like(mean, rng) < 0.5, 1.0, -1.0)
        corners = th.stack([mean + reach, mean - reach]).clamp(-_HALF_RANGE, _HALF_RANGE)
        with th.enable_grad():
            q_values = th.stack([self._q(features, corner) for corner in corners.requires_grad_()])
            (gradients,) = th.autograd.grad(q_values.sum(), corners)
        corners = corners.detach()
        slope, curvature = gradients.mean(0), (gradients[0] - gradients[1]) / (corners[0] - corners[1])
        offsets = self.positions - corners.mean(0).unsqueeze(-1)
        return q_values.detach().mean(0), offsets * (slope.unsqueeze(-1) + offsets * curvature.unsqueeze(-1) / 2)

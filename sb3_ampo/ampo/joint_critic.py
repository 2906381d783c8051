"""Critics for Box actions that take the whole action as an input, and so can say that joints must move together."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ampo.ampo.critic import BackupValues, Critic
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.heads import GaussianHead, TableHead
from sb3_ampo.learning.networks import absorb
from sb3_ampo.learning.randomness import normal_like, uniform_like
from sb3_ampo.spaces.actions import ActionLayout, sample_choices
from sb3_ampo.spaces.box import middle
from sb3_ampo.spaces.encoders import Drift

# Actions enter on about [−2, 2], so that they vary about as much as the standardised observations beside them.
_HALF_RANGE = 2.0
_LAST_UNIFORM = 1 - 2**-24  # the largest float32 draw


class JointCritic(Critic):
    """Q(s, a), with one input for each entry of the action."""

    def __init__(
        self, n_features: int, layout: ActionLayout, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__(n_features + layout.n_components, 1, widths, activation, layer_norm)
        self._register_scaling(layout)

    @abstractmethod
    def _register_scaling(self, layout: Any) -> None: ...

    @abstractmethod
    def _opposite_draws(self, old: Any, rng: np.random.Generator) -> list[th.Tensor]:
        """An antithetic pair of choices from π, in whose mean the noise of Q's slope cancels."""

    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return th.cat([features, actions], 1), th.ones_like(actions[:, :1])

    def _q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.normalised_q(features, actions) * self.scale + self.offset

    def q_taken(self, features: th.Tensor, old: Any, choices: th.Tensor) -> th.Tensor:
        return in_chunks(self._q, features, self.describe(old, choices))

    def backup_values(self, features: th.Tensor, old: Any, choices: th.Tensor, rng: np.random.Generator) -> BackupValues:
        first, second = (self.q_taken(features, old, draw) for draw in self._opposite_draws(old, rng))
        q_taken = self.q_taken(features[: len(choices)], old, choices)
        return BackupValues((first + second) / 2, q_taken, (first - second).abs() / 2)


class GaussianCritic(JointCritic):
    """It sees an action as the bounds clip it, about the middle of the policy's extent and in units of it."""

    extent: th.Tensor

    def _register_scaling(self, layout: Any) -> None:
        self.register_buffer("extent", th.ones(layout.n_components))

    @th.no_grad()
    def follow(self, old: GaussianHead) -> None:
        if not self.is_blank:  # with no Q to keep, its first weights should suit the new unit
            shift = self.describe(old, middle(old.layout.low, old.layout.high, old.extent))
            drift = Drift(ratio=old.extent / self.extent, shift=shift)
            absorb(self.first_layer.weight[:, -len(self.extent) :], self.first_layer.bias, drift)
        self.extent.copy_(old.extent)

    def describe(self, old: Any, choices: th.Tensor) -> th.Tensor:
        low, high = old.layout.low, old.layout.high
        return (choices.clamp(low, high) - middle(low, high, self.extent)) * (_HALF_RANGE / self.extent)

    def state_values(self, features: th.Tensor, policy: Callable[[], GaussianHead]) -> th.Tensor:
        """Q at the mean action, which needs no draw."""
        old = policy()
        return self._q(features, self.describe(old, old.mu))

    def _opposite_draws(self, old: GaussianHead, rng: np.random.Generator) -> list[th.Tensor]:
        spread = old.sigma * normal_like(old.mu, rng)
        return [old.mu + spread, old.mu - spread]

    def action_values(self, features: th.Tensor, old: GaussianHead, rng: np.random.Generator) -> tuple[th.Tensor, th.Tensor]:
        """Q's mean slope and curvature under π, without bias, from its gradients at two opposite draws."""
        noise = normal_like(old.mu, rng)
        with th.enable_grad():
            sides = th.stack([noise, -noise]).requires_grad_()
            q_values = th.stack([self._q(features, self.describe(old, old.mu + old.sigma * side)) for side in sides])
            ahead, behind = th.autograd.grad(q_values.sum(), sides)[0]
        return q_values.detach().mean(0), th.stack([ahead + behind, (ahead - behind) * noise], -1) / 2


class BinnedCritic(JointCritic):
    """Each component's bins are spread evenly over its input."""

    positions: th.Tensor

    def _register_scaling(self, layout: Any) -> None:
        spacing = 2 * _HALF_RANGE / (layout.real.sum(1, keepdim=True) - 1).clamp(min=1)
        ranks = th.arange(layout.width, device=spacing.device)
        self.register_buffer("positions", ranks * spacing - _HALF_RANGE, persistent=False)

    def describe(self, old: Any, choices: th.Tensor) -> th.Tensor:
        return self.positions.T.gather(0, choices)

    def state_values(self, features: th.Tensor, policy: Callable[[], TableHead]) -> th.Tensor:
        """Q at the mean action, which needs no draw."""
        return self._q(features, (policy().probabilities * self.positions).sum(-1))

    def _opposite_draws(self, old: TableHead, rng: np.random.Generator) -> list[th.Tensor]:
        uniforms = uniform_like(old.probabilities[..., :1], rng)
        return [sample_choices(old.probabilities, side) for side in (uniforms, _LAST_UNIFORM - uniforms)]

    def action_values(self, features: th.Tensor, old: TableHead, rng: np.random.Generator) -> tuple[th.Tensor, th.Tensor]:
        """Q at each bin of each component, with the other components drawn from π. It takes a pass for each."""
        drawn, q_values = self._opposite_draws(old, rng)[0], th.zeros_like(old.scores)
        for component, rank in old.layout.real.nonzero().tolist():
            choices = drawn.index_fill(1, drawn.new_tensor([component]), rank)
            q_values[:, component, rank] = self.q_taken(features, old, choices)
        return (q_values * old.probabilities).sum(-1).mean(1), q_values

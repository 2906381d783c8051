"""Q-critics. A kind of critic is a network that answers a few questions; ``evaluation.py`` does the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ampo.arrays import states_last
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.heads import Head
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.spaces.actions import ActionLayout

# Advantages are far smaller than values, so their outputs are scaled down, and with them the optimizer's noise.
ADVANTAGE_GAIN = 0.3
_MOMENTS_RATE = 0.2
_HARMLESS_MEAN = 2.5  # of the rewards, in their deviations


class BackupValues(NamedTuple):
    values: th.Tensor  # V
    q_taken: th.Tensor
    deviations: th.Tensor | float = 0.0  # of Q over the draws that V is the mean of, if it is sampled


class Critic(ScaledMlp, ABC):
    """``features`` are (rows, n), and ``old`` is π^t on those rows. Output 0 is in V's unit."""

    origin: th.Tensor  # the value that it starts at, and measures its unit from

    def __init__(
        self, n_inputs: int, n_outputs: int, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__(n_inputs, n_outputs, widths, activation, layer_norm)
        self.register_buffer("origin", th.zeros(()))

    @abstractmethod
    def describe(self, old: Any, choices: th.Tensor) -> th.Tensor:
        """The taken actions, as ``normalised_q`` reads them."""

    @abstractmethod
    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """What the network is given, and the weights that sum its outputs to Q(s, a)."""

    def normalised_q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Q(s, a) before the scale and the offset: what the fit regresses."""
        inputs, readout = self.inputs_and_readout(features, actions)
        return (self(inputs) * readout).sum(1)

    @abstractmethod
    def state_values(self, features: th.Tensor, policy: Callable[[], Any]) -> th.Tensor:
        """V(s). ``policy`` gives the head, and is called only by a critic that needs it."""

    @abstractmethod
    def action_values(self, features: th.Tensor, old: Any, rng: np.random.Generator) -> tuple[th.Tensor, th.Tensor]:
        """V(s), and Q in the shape of the scores, up to a constant for each component."""

    @abstractmethod
    def backup_values(self, features: th.Tensor, old: Any, choices: th.Tensor, rng: np.random.Generator) -> BackupValues:
        """Only the first rows have ``choices``. The rest are final observations."""

    def follow(self, old: Any) -> None:
        """Adapt the scaling of actions to the policy, and keep Q as it was."""

    def normalised(self, returns: th.Tensor) -> th.Tensor:
        return (returns - self.offset[0]) / self.scale

    def exceeds(self, largest_reward: float, gamma: float) -> bool:
        """Whether the returns spread more widely than any that such rewards could add up to. Rewards of 0 prove nothing."""
        return 0 < largest_reward < (1 - gamma) * self.scale.item()

    @th.no_grad()
    def restart(self, moments: th.Tensor) -> None:
        """Go back to values of 0, and take the next unit from the next returns. The hidden layers stay."""
        for tensor in (self.head.weight, self.head.bias, self.offset, self.origin, moments):
            tensor.zero_()
        self.scale.fill_(1)

    def start_level(self, rewards: th.Tensor, gamma: float) -> None:
        """Start at the value of the constant in rewards that go on without end. Climbing to it would drown the advantages.

        Rewards that are all equal leave it at 0, so that a cost for each step still makes the untried look better.
        """
        mean, harmless = rewards.double().mean().item(), _HARMLESS_MEAN * rewards.double().std(correction=0).item()
        if gamma < 1 and abs(mean) > harmless and (rewards != rewards[0]).any():
            self.offset[0] = self.origin.fill_((mean - harmless**2 / mean) / (1 - gamma))

    def track(self, moments: th.Tensor, returns: th.Tensor, damping: th.Tensor) -> None:
        """Move ``moments`` toward the mean and the mean square of the returns, and the critic's unit with them."""
        first = not moments.any()  # no reward has been seen yet
        returns, weights = returns.double() - self.origin, damping.double().square()
        latest = th.stack([(weights * returns).mean(), (weights * returns.square()).mean()]) / weights.mean()
        moments.lerp_(latest, 1.0 if first else _MOMENTS_RATE)
        mean, mean_square = moments.tolist()
        # A share of the mean stays in, so that the unit cannot shrink to nothing when all returns are equal.
        spread = math.sqrt(max(mean_square - 0.99 * mean**2, 0.0))
        if spread > 1e-30:
            offset = th.zeros_like(self.offset)
            offset[0] = mean + self.origin.item()
            self.rescale(spread, offset, preserve=not first)


class DuelingCritic(Critic):
    """Q(s, a) = V(s) + Σᵢ (Aᵢ(s, aᵢ) − πᵢ·Aᵢ(s, ·)), from one pass over the state."""

    def __init__(
        self, n_features: int, layout: ActionLayout, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__(n_features, 1 + layout.n_scores, widths, activation, layer_norm)

    def describe(self, old: Head, choices: th.Tensor) -> th.Tensor:
        return F.pad(old.contrast(choices).flatten(1) * ADVANTAGE_GAIN, (1, 0), value=1.0)

    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return features, actions

    def state_values(self, features: th.Tensor, policy: Callable[[], Head]) -> th.Tensor:
        return self.outputs(features)[:, 0]

    def action_values(self, features: th.Tensor, old: Head, rng: np.random.Generator) -> tuple[th.Tensor, th.Tensor]:
        outputs = in_chunks(self.outputs, features)
        return outputs[:, 0], ADVANTAGE_GAIN * states_last(outputs[:, 1:].reshape(old.scores.shape))

    def backup_values(self, features: th.Tensor, old: Head, choices: th.Tensor, rng: np.random.Generator) -> BackupValues:
        values, advantages = self.action_values(features, old, rng)  # one pass gives both
        rows = slice(len(choices))
        return BackupValues(values, values[rows] + (old.rows(rows).contrast(choices) * advantages[rows]).sum((1, 2)))

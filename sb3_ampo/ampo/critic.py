"""Q-critics. A kind of critic is a network that answers a few questions; ``evaluation.py`` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ampo.ampo.defaults import constant
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.learning.table import one_hot
from sb3_ampo.spaces.actions import ActionLayout

# Advantages are far smaller than values, so their outputs are scaled down, and with them the optimizer's noise.
ADVANTAGE_GAIN = 0.3


class BackupValues(NamedTuple):
    values: th.Tensor  # V
    q_taken: th.Tensor
    deviations: th.Tensor | float = 0.0  # of Q over the draws that V is the mean of, if it is sampled


class Critic(ScaledMlp, ABC):
    """``features`` are (rows, n), and ``probabilities`` are π^t, as a table. Output 0 is in V's unit."""

    ratio_power = constant(1)
    """Retrace's importance ratio is raised to this, as a function of the steps learned from."""

    @abstractmethod
    def describe(self, probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """The taken actions, as ``normalised_q`` reads them."""

    @abstractmethod
    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """What the network is given, and the weights that sum its outputs to Q(s, a)."""

    def normalised_q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Q(s, a) before the scale and the offset: what the fit regresses."""
        inputs, readout = self.inputs_and_readout(features, actions)
        return (self(inputs) * readout).sum(1)

    @abstractmethod
    def state_values(self, features: th.Tensor, probabilities: Callable[[], th.Tensor]) -> th.Tensor:
        """V(s). ``probabilities`` is called only by a critic that needs them."""

    @abstractmethod
    def action_values(
        self, features: th.Tensor, probabilities: th.Tensor, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """V(s), and each component's Q at each of its choices, up to a constant."""

    @abstractmethod
    def backup_values(
        self, features: th.Tensor, probabilities: th.Tensor, choices: th.Tensor, rng: np.random.Generator
    ) -> BackupValues:
        """Only the first rows have ``choices``. The rest are final observations."""

    def forget_advantages(self) -> None:
        """The task has changed. Drop any belief about actions that the policy will not take, and so cannot correct."""


class DuelingCritic(Critic):
    """Q(s, a) = V(s) + Σᵢ (Aᵢ(s, aᵢ) − πᵢ·Aᵢ(s, ·)), from one pass over the state."""

    def __init__(
        self, n_features: int, layout: ActionLayout, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__(n_features, 1 + layout.n_scores, widths, activation, layer_norm)

    def describe(self, probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
        return F.pad((one_hot(choices, probabilities) - probabilities).flatten(1) * ADVANTAGE_GAIN, (1, 0), value=1.0)

    def inputs_and_readout(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return features, actions

    def state_values(self, features: th.Tensor, probabilities: Callable[[], th.Tensor]) -> th.Tensor:
        return self.outputs(features)[:, 0]

    def action_values(
        self, features: th.Tensor, probabilities: th.Tensor, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        outputs = self.outputs(features)
        return outputs[:, 0], ADVANTAGE_GAIN * outputs[:, 1:].reshape(probabilities.shape)

    @th.no_grad()
    def forget_advantages(self) -> None:
        self.head.weight[1:], self.head.bias[1:] = 0, 0

    def backup_values(
        self, features: th.Tensor, probabilities: th.Tensor, choices: th.Tensor, rng: np.random.Generator
    ) -> BackupValues:
        values, advantages = self.action_values(features, probabilities, rng)  # one pass gives both
        rows = slice(len(choices))
        coefficients = one_hot(choices, probabilities[rows]) - probabilities[rows]
        return BackupValues(values, values[rows] + (coefficients * advantages[rows]).sum((1, 2)))

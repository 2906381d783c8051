"""What a feature set is, and the two kinds that users write."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch as th
from torch import nn

from sb3_ampo.arrays import Array


class Active(NamedTuple):
    """Sparse features: the indices (batch, n_active) that are nonzero, and the value that they all have."""

    indices: Array
    value: float


class Features(nn.Module, ABC):
    """A map from a batch of raw observations to ``n_features`` numbers. Its buffers are saved with the policy."""

    joint: ClassVar[bool] = False

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.n_features = n_features

    @abstractmethod
    def forward(self, observations: Any) -> Array | Active: ...

    def adapt(self, observations: Any) -> bool:
        """Look at a rollout's observations. Return true if the features changed, so that the weights are refitted."""
        return False


class StateFeatures(Features):
    """``forward`` gives ψ(s), (batch, n_features) or ``Active``. Each action has weights of its own."""


class JointFeatures(Features):
    """``forward`` gives x(s, a) for every action, (batch, n_actions, n_features). All actions share the weights."""

    joint = True

    def value_features(self, observations: Any) -> th.Tensor:
        """The features of the baseline V, (batch, any number). By default, the mean of x over actions and a constant."""
        return nn.functional.pad(self(observations).float().mean(1), (0, 1), value=1.0)

"""How new each state of a batch is."""

import numpy as np
import torch as th
from torch import nn

from sb3_ampo.learning.regression import explained_shares

_REFERENCE_ROWS = 1024
_MAX_DIMENSIONS = 256
_RESOLUTION = 50.0  # the mean squared distance between states, in units of the kernel's squared width
_STEP_COST, _SWEEPS = 0.02, 24
_PAID = -0.5  # the best reward so far draws like a choice that was tried twice, or the search would shun it
_NOWHERE = -20.0  # less new than any count makes a choice


def novelty(features: th.Tensor, continues: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    """1/√(the number of like states in the batch), for each row.

    :param continues: for the first rows, whether the next row is the next step
    """
    if features.shape[1] > _MAX_DIMENSIONS:
        draws = th.randn(features.shape[1], _MAX_DIMENSIONS, generator=th.Generator().manual_seed(0))
        features = features @ draws.to(features)
    keys = features - features.mean(0)
    keys = keys * predictability(keys, continues)
    keys = keys * (_RESOLUTION / (2 * keys.square().sum(1).mean() + 1e-12)).sqrt()
    reference = keys[rng.permutation(len(keys))[:_REFERENCE_ROWS]]
    counts = [_likeness(part, reference).sum(1) for part in keys.split(256)]
    return (th.cat(counts) + 1).rsqrt()


def _likeness(keys: th.Tensor, reference: th.Tensor) -> th.Tensor:
    """A kernel with heavy tails, so that far states are told apart from very far ones."""
    squared = th.addmm(1 + reference.square().sum(1), keys, reference.T, alpha=-2).add_(keys.square().sum(1, keepdim=True))
    return squared.square_().reciprocal_()


def predictability(centred: th.Tensor, continues: th.Tensor) -> th.Tensor:
    """The share of each entry's variance that a linear fit on the step before explains. Noise has none, and so is not new."""
    rows = continues.nonzero()[:, 0][: 2 * _REFERENCE_ROWS]
    return explained_shares(centred[rows].double(), centred[rows + 1].double()).to(centred)


class Frontier(nn.Module):
    """For states that can be counted: how new the newest choice is that each choice leads on to.

    A choice's newness is −log √(1 + its count), and each step on the way to it costs a little.
    """

    visits: th.Tensor
    onward: th.Tensor  # the mean value of the states that followed each choice

    def __init__(self, n_states: int, table_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("visits", th.zeros(n_states, *table_shape))
        self.register_buffer("onward", th.full((n_states, *table_shape), _NOWHERE))

    def values(self) -> th.Tensor:
        return (-self.visits.log1p() / 2).maximum(self.onward - _STEP_COST)

    def preferences(self, states: th.Tensor) -> th.Tensor:
        """Near 1 for each state's best choices, and 0 for the rest, so that a far frontier draws as much as a near one."""
        values = self.values()[states]
        return ((values - values.amax(2, keepdim=True)) / _STEP_COST).exp()

    def promise(self, states: th.Tensor) -> float:
        """About 1 while these states lead on to untried choices, and falling as 1/√(visits) once all have been tried."""
        return (self.values()[states].max() - _PAID).exp().item()

    def plan(self, states: th.Tensor, taken: th.Tensor, following: th.Tensor, terminated: th.Tensor, paid: th.Tensor) -> None:
        """Value iteration over these steps, whose choices ``taken`` marks in a table. Those that ``paid`` best draw too."""
        least = th.where(paid, _PAID, _NOWHERE)
        counts = th.zeros_like(self.visits).index_add_(0, states, taken)
        self.onward.sub_(_STEP_COST).clamp_(min=_NOWHERE)  # what the batch does not renew grows stale
        for _ in range(_SWEEPS):
            best = self.values().amax(2).mean(1)
            after = th.where(terminated, _NOWHERE, best[following]).maximum(least)
            sums = th.zeros_like(self.onward).index_add_(0, states, taken * after[:, None, None])
            self.onward.copy_(th.where(counts > 0, sums / counts, self.onward))

"""Observations as the built-in features read them: a vector of category indices, or of scaled numbers."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ampo.arrays import Array, cast, clip, namespace
from sb3_ampo.features.scaling import with_log_tails

# Many envs write "no bound" as float32's largest number.
_LARGEST_TRUE_BOUND = 1e6
# An unbounded entry is scaled so that this many standard deviations reach ±1.
_DEVIATIONS = 3.0
# ±1 is at most this many times the lower quartile of an entry's moves, times the share of steps on which it moves.
# That is further than three deviations for an ordinary entry, and keeps a rare large value from drowning the small ones.
_QUARTILES = 15.0
# Bounds that would hold an entry to less than this share of its due size are placeholders.
_LEAST_SHARE = 0.25


def leaves(space: spaces.Space) -> list[Any]:
    return list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]


def bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of every entry of the flattened observation."""
    ranges = []
    for leaf in leaves(space):
        if isinstance(leaf, spaces.Box):
            ranges.append((leaf.low, leaf.high))
        elif isinstance(leaf, spaces.MultiBinary):
            ranges.append((np.zeros(leaf.shape), np.ones(leaf.shape)))
        else:
            ranges.append((leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1))
    low, high = (np.concatenate([np.ravel(end).astype(float) for end in ends]) for ends in zip(*ranges, strict=True))
    return low, high


def is_finite(space: spaces.Space) -> bool:
    """Whether every entry takes whole values between true bounds."""
    whole = all(not np.issubdtype(leaf.dtype, np.floating) for leaf in leaves(space))
    return whole and bool(np.abs(bounds(space)).max() < 2**53)


class Flatten(nn.Module):
    def __init__(self, space: spaces.Space, dtype: str) -> None:
        super().__init__()
        self.names = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.sizes = [int(np.prod(leaf.shape)) for leaf in leaves(space)]
        self.dtype = dtype

    def forward(self, observations: Any) -> Array:
        if self.names is None:
            return cast(observations, self.dtype).reshape(-1, self.sizes[0])
        parts = [cast(observations[name], self.dtype).reshape(-1, n) for name, n in zip(self.names, self.sizes, strict=True)]
        return namespace(parts[0]).concatenate(parts, axis=1)


class UnitBox(nn.Module):
    """Flattens observations and scales them to about [−1, 1]: by their bounds, or else by the first batch in which they vary.

    A scale is set once, since fixed features under another scale could not express the policy that was learned.

    :param zoom: if given, bounded entries are scaled by that batch too, and as a rule magnified at most this many times
    :param compress: whether values beyond ±1 grow as a logarithm, so that any later range stays within reach
    """

    largest_gain: th.Tensor
    centre: th.Tensor
    gain: th.Tensor
    bounded: th.Tensor
    centred: th.Tensor  # 1 once a batch has been seen
    settled: th.Tensor  # 1 for each entry whose scale is set

    def __init__(self, space: spaces.Space, adaptive: bool, zoom: float | None = None, compress: bool = True) -> None:
        super().__init__()
        low, high = bounds(space)
        bounded = (np.maximum(-low, high) < _LARGEST_TRUE_BOUND) & (high > low)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.size, self.compress = len(low), compress
        fixed = (bounded & (zoom is None)) | (not adaptive)
        self.has_tails = compress and not fixed.all()
        self.flatten = Flatten(space, "float32")
        self.register_buffer("bounded", th.as_tensor(bounded), persistent=False)
        largest_gain = np.where(bounded, 2 * (zoom or 1) / (high - low), np.finfo(np.float32).max)
        self.register_buffer("largest_gain", th.as_tensor(largest_gain, dtype=th.float32), persistent=False)
        for name, start in {"centre": (low + high) / 2, "gain": 2 / (high - low), "centred": 0, "settled": fixed}.items():
            self.register_buffer(name, th.as_tensor(start, dtype=th.float32))

    def forward(self, observations: Any) -> Array:
        values = (self.flatten.forward(observations) - self.centre) * self.gain
        return with_log_tails(values, 1.0) if self.has_tails else values

    def confined(self, observations: Any) -> Array:
        """Within [−1, 1]. An unbounded entry is squashed, and keeps its order."""
        values = self.forward(observations)
        if self.compress:
            values = namespace(values).where(self.bounded, values, values / (1 + abs(values)))
        return clip(values, -1.0, 1.0)

    def hold(self) -> None:
        """Something was learned on the present scaling. If no batch has shaped it yet, none will."""
        if self.centred < 0.5:
            self.settled.fill_(1)

    def adapt(self, observations: Any) -> bool:
        """An entry that varies for the first time has been 0 until now, so its new scale changes no earlier state."""
        unset = self.settled < 0.5
        if not unset.any():
            return False
        values, first = self.flatten(observations).double(), bool(self.centred < 0.5)
        if first:
            self.centre.copy_(th.where(unset, values.median(0).values, self.centre))
            self.centred.fill_(1)
        moves = values - self.centre
        unset &= moves.ne(0).any(0)
        gain = 1 / _reach(moves[:, unset])
        self.gain[unset] = gain.minimum(self.largest_gain[unset].maximum(_LEAST_SHARE * gain)).float().nan_to_num()
        self.settled[unset] = 1
        return first or bool(unset.any())


def _reach(moves: th.Tensor) -> th.Tensor:
    """For each column of distances from the centre, the one that is to become 1."""
    ordered, n_moves = moves.abs().sort(0).values, moves.ne(0).sum(0)
    quartile = ordered.gather(0, (len(moves) - n_moves + n_moves // 4)[None])[0]
    return (_DEVIATIONS * moves.square().mean(0).sqrt()).minimum(_QUARTILES * quartile * n_moves / len(moves))

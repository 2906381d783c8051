"""Batches of observations: checking, slicing, and encoding them as floats."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ampo.arrays import Array, cast, clip
from sb3_ampo.features.scaling import RunningMoments

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_DEVIATIONS = 5.0


def map_leaves(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dicts of them."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def take(observations: Any, rows: th.Tensor | slice) -> Any:
    if isinstance(rows, slice):
        return map_leaves(lambda leaf: leaf[rows], observations)
    return map_leaves(lambda leaf: leaf.index_select(0, rows), observations)


def concatenate(batches: Sequence[Any]) -> Any:
    return map_leaves(lambda *leaves: th.cat(leaves), *batches)


def count(observations: Any) -> int:
    return (next(iter(observations.values())) if isinstance(observations, dict) else observations).shape[0]


def leaf_spaces(space: spaces.Space) -> Any:
    """The space itself, or a plain dict of a Dict's spaces."""
    leaves = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    if not all(isinstance(leaf, _LEAF_SPACES) for leaf in leaves.values()):
        raise ValueError(
            f"The env's observation space must be Box, Discrete, MultiDiscrete, MultiBinary or a flat Dict of them; "
            f"got {space}. gymnasium.wrappers.FlattenObservation converts most others"
        )
    return leaves if isinstance(space, spaces.Dict) else space


def bytes_per_observation(space: spaces.Space) -> int:
    leaves: Any = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def check_observations(observations: Any, space: spaces.Space) -> None:
    """Refuse values that would corrupt the weights, or be encoded as no state at all."""
    if isinstance(space, spaces.Dict):
        for key, leaf in space.spaces.items():
            check_observations(observations[key], leaf)
    elif observations.is_floating_point() and not observations.float().isfinite().all():
        raise ValueError("An observation contains NaN or infinity")
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = categories(space)
        offsets = observations.cpu().numpy().reshape(-1, len(sizes)).astype(np.int64) - starts
        if ((offsets < 0) | (offsets >= sizes)).any():
            raise ValueError(f"An observation lies outside the observation space {space}")


def categories(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each component."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(sizes).astype(np.int64)


class OneHotEncoder(nn.Module):
    """Unlike SB3's preprocessing, this honours ``start`` and an ``nvec`` of any shape."""

    components: th.Tensor
    levels: th.Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        starts, sizes = categories(space)
        self.n_components = len(sizes)
        levels = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
        self.register_buffer("components", th.as_tensor(np.repeat(np.arange(len(sizes)), sizes)), persistent=False)
        self.register_buffer("levels", th.as_tensor(levels), persistent=False)

    def forward(self, observations: Array) -> Array:
        values = cast(observations, "int64").reshape(-1, self.n_components)
        if self.n_components > 1:
            values = values[:, self.components]
        return cast(values == self.levels, "float32")


class FloatEncoder(nn.Module):
    def __init__(self, shape: tuple[int, ...], divisor: float) -> None:
        super().__init__()
        self.shape, self.divisor = shape or (1,), divisor

    def forward(self, observations: Array) -> Array:
        values = cast(observations, "float32").reshape(-1, *self.shape)
        return values if self.divisor == 1 else values / self.divisor


class StandardisingEncoder(RunningMoments):
    def forward(self, observations: Array) -> Array:
        return clip(self.standardise(observations), -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class CentringEncoder(RunningMoments):
    """For boolean grids: dividing by the spread too would blow up their rarely lit cells."""

    def forward(self, observations: Array) -> Array:
        return self.centre(observations)


class DictEncoder(nn.Module):
    def __init__(self, encoders: dict[str, nn.Module]) -> None:
        super().__init__()
        self.names = list(encoders)  # a ModuleDict refuses keys with a dot
        self.encoders = nn.ModuleList(encoders.values())

    def forward(self, observations: dict[str, Array]) -> dict[str, Array]:
        return {name: encoder(observations[name]) for name, encoder in zip(self.names, self.encoders, strict=True)}


def make_encoder(space: spaces.Space, normalize_images: bool, standardise: bool) -> nn.Module:
    """A module from raw observations to what a features extractor expects. It takes NumPy arrays too."""
    if isinstance(space, spaces.Dict):
        return DictEncoder({key: make_encoder(leaf, normalize_images, standardise) for key, leaf in space.spaces.items()})
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHotEncoder(space)
    shape = space.shape or ()
    if standardise and len(shape) == 3 and space.dtype == bool:
        return CentringEncoder(shape)
    # Images and flags have a scale already.
    if standardise and isinstance(space, spaces.Box) and len(shape) < 3 and space.dtype != bool:
        return StandardisingEncoder(shape or (1,))
    return FloatEncoder(shape, 255.0 if normalize_images and is_image_space(space) else 1.0)


def update_encoder(encoder: nn.Module, observations: Any) -> None:
    """Add a batch to the running statistics, where the encoder keeps any."""
    if isinstance(encoder, DictEncoder):
        for name, leaf in zip(encoder.names, encoder.encoders, strict=True):
            update_encoder(leaf, observations[name])
    elif isinstance(encoder, RunningMoments):
        encoder.update(observations)

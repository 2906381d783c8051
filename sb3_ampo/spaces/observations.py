"""Batches of observations: checking them, and slicing them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def map_leaves(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dicts of them."""
    if isinstance(batches[0], dict):
        return {key: map_leaves(function, *(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def take(observations: Any, rows: th.Tensor | slice) -> Any:
    if isinstance(rows, slice):
        return map_leaves(lambda leaf: leaf[rows], observations)
    return map_leaves(lambda leaf: leaf.index_select(0, rows), observations)


def spaced(n_rows: int, most: int = 1024) -> slice:
    """Evenly spaced rows, which by default are enough for a mean."""
    return slice(None, None, -(-n_rows // most))


def concatenate(batches: Sequence[Any]) -> Any:
    return map_leaves(lambda *leaves: th.cat(leaves), *batches)


def count(observations: Any) -> int:
    return count(next(iter(observations.values()))) if isinstance(observations, dict) else observations.shape[0]


def n_entries(observations: Any) -> int:
    """In one row of a batch."""
    return sum(map(n_entries, observations.values())) if isinstance(observations, dict) else observations.shape[1:].numel()


def leaf_spaces(space: spaces.Space) -> Any:
    """The space itself, or a plain dict of a Dict's spaces."""
    leaves = keyed_spaces(space)
    if not leaves or not all(isinstance(leaf, _LEAF_SPACES) for leaf in leaves.values()):
        raise ValueError(
            f"The env's observation space must be Box, Discrete, MultiDiscrete, MultiBinary or a Tuple or Dict of them; "
            f"got {space}. gymnasium.wrappers.FlattenObservation converts most others"
        )
    return leaves if isinstance(space, spaces.Dict) else space


def keyed_spaces(space: spaces.Space) -> dict[str, Any]:
    """A Dict's spaces, or else the space itself under the key ""."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}


def bytes_per_observation(space: spaces.Space) -> int:
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in keyed_spaces(space).values())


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

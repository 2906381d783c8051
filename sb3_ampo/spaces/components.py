"""An action space as categorical components: how many choices each has, and what the env receives for each choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ampo.migration import format_in_force
from sb3_ampo.parsing import integer

MAX_CHOICES = 1_000_000
DEFAULT_BINS = 7
# An integer Box with more values than this is a measurement, and is cut into bins.
MAX_WHOLE_VALUES = 1024
Bins: TypeAlias = int | Sequence[int] | np.ndarray | None


class Components(NamedTuple):
    """Component i has ``sizes[i]`` evenly spaced values from ``low[i]`` to ``high[i]``."""

    sizes: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_components(leaves: Sequence[spaces.Space], n_bins: Bins, default_bins: int = DEFAULT_BINS) -> list[Components]:
    """:param n_bins: one count for all entries of the Boxes among ``leaves``, or one for each"""
    entries = [leaf.low.size if isinstance(leaf, spaces.Box) else 0 for leaf in leaves]
    if n_bins is None:
        return [_components(leaf, None, default_bins) for leaf in leaves]
    if not any(entries):
        raise ValueError(f"n_bins applies to Box action spaces only; this one holds {', '.join(map(str, leaves))}")
    counts = np.array([integer("n_bins", count, 2, MAX_CHOICES) for count in np.ravel(np.array(n_bins, dtype=object))])
    if np.ndim(n_bins) and len(counts) != sum(entries):
        raise ValueError(f"n_bins has {len(counts)} counts; expected one number, or {sum(entries)}: one for each Box entry")
    shares = np.split(np.broadcast_to(counts, sum(entries)), np.cumsum(entries)[:-1])
    return [_components(leaf, share, default_bins) for leaf, share in zip(leaves, shares, strict=True)]


def _components(space: Any, n_bins: np.ndarray | None, default_bins: int) -> Components:
    if isinstance(space, spaces.Box):
        return _bins(space, n_bins, default_bins)
    if isinstance(space, spaces.MultiBinary):
        sizes = np.full(int(np.prod(space.shape)), 2)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    else:
        raise ValueError(
            "The env's action space must be Discrete, MultiDiscrete, MultiBinary, a bounded Box, or a Tuple or Dict of them; "
            f"got {space}"
        )
    low = np.broadcast_to(getattr(space, "start", 0), space.shape or ()).ravel().astype(float)
    return Components(sizes, low, low + sizes - 1)


def _bins(space: spaces.Box, n_bins: np.ndarray | None, default_bins: int) -> Components:
    if not space.is_bounded():
        raise ValueError(
            f"The action space {space} is unbounded, and a grid of bins needs bounds. Give the Box finite ones, or wrap "
            "the env: gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high, shape))"
        )
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    sizes = np.full(len(low), default_bins) if n_bins is None else n_bins
    if not is_continuous(space) and format_in_force() >= 2:
        n_values = high - low + 1
        sizes = np.where(n_values <= (MAX_WHOLE_VALUES if n_bins is None else n_bins), n_values, sizes).astype(np.int64)
    return Components(sizes, low, high)


def is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating)


def choice_values(components: Components, whole: bool) -> np.ndarray:
    """The value of every choice, component after component."""
    sizes, low, high = (column.repeat(components.sizes) for column in components)
    ranks = np.arange(len(sizes)) - (components.sizes.cumsum() - components.sizes).repeat(components.sizes)
    values = np.where(ranks == sizes - 1, high, low + ranks * ((high - low) / np.maximum(sizes - 1, 1)))
    return values.round() if whole else values

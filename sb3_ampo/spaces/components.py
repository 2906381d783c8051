"""An action space as categorical components: how many choices each has, and what the env receives for each choice."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ampo.parsing import integer
from sb3_ampo.spaces.structure import named_leaves

MAX_CHOICES = 1_000_000
DEFAULT_BINS = 7
# An integer Box with more values than this is a measurement, and is cut into bins.
MAX_WHOLE_VALUES = 1024
# Components are packed into one row once padding would multiply the table's size by more than this.
_MAX_PADDING = 4
Bins: TypeAlias = int | Sequence[int] | np.ndarray | None


def count_choices(space: spaces.Space, n_bins: Bins = None) -> list[int]:
    """The number of choices of each component.

    :param n_bins: one count for all entries of the space's Boxes, or one for each
    """
    leaves = list(named_leaves(space).values())
    entries = [leaf.low.size if isinstance(leaf, spaces.Box) else 0 for leaf in leaves]
    shares: Any = [None] * len(leaves)
    if n_bins is not None:
        if not any(entries):
            raise ValueError(f"n_bins applies to Box action spaces only; this one holds {', '.join(map(str, leaves))}")
        counts = np.array([integer("n_bins", count, 2, MAX_CHOICES) for count in np.ravel(np.array(n_bins, dtype=object))])
        if np.ndim(n_bins) and len(counts) != sum(entries):
            raise ValueError(
                f"n_bins has {len(counts)} counts; expected one number, or {sum(entries)}: one for each Box entry"
            )
        shares = np.split(np.broadcast_to(counts, sum(entries)), np.cumsum(entries)[:-1])
    sizes = [int(size) for leaf, share in zip(leaves, shares, strict=True) for size in _sizes(leaf, share)]
    if not sizes:
        raise ValueError(f"The action space {space} holds no action")
    return sizes


def _sizes(space: Any, n_bins: np.ndarray | None) -> np.ndarray:
    if isinstance(space, spaces.Box):
        sizes = np.full(space.low.size, DEFAULT_BINS) if n_bins is None else n_bins
        n_values = np.inf if is_continuous(space) else np.ravel(space.high.astype(float) - space.low + 1)
        return np.where(n_values <= (MAX_WHOLE_VALUES if n_bins is None else n_bins), n_values, sizes)
    if isinstance(space, spaces.MultiBinary):
        return np.full(int(np.prod(space.shape)), 2)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    raise ValueError(
        f"The env's action space must be Discrete, MultiDiscrete, MultiBinary, Box, or a Tuple or Dict of them; got {space}"
    )


def needs_packing(space: spaces.Space, sizes: Sequence[int]) -> bool:
    return len(sizes) * max(sizes) > _MAX_PADDING * sum(sizes) and not isinstance(space, spaces.Box)


def is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating)


def choice_values(space: Any, sizes: np.ndarray) -> np.ndarray:
    """The value of every choice of a plain space, component after component. They are evenly spaced."""
    if not isinstance(space, spaces.Box):
        low = np.broadcast_to(getattr(space, "start", 0), space.shape or ()).ravel().astype(float)
        high = low + sizes - 1
    elif space.is_bounded():
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    else:
        raise ValueError(
            f"The action space {space} is unbounded, and a grid of bins needs bounds. Give the Box finite ones, or wrap "
            "the env: gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high, shape))"
        )
    counts, low, high = (column.repeat(sizes) for column in (sizes, low, high))
    ranks = np.arange(len(counts)) - (sizes.cumsum() - sizes).repeat(sizes)
    values = np.where(ranks == counts - 1, high, low + ranks * ((high - low) / np.maximum(counts - 1, 1)))
    return values if is_continuous(space) else values.round()

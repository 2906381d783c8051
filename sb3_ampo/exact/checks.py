"""Checks on the arrays that describe an MDP."""

import math

import numpy as np
from numpy.typing import ArrayLike

MAX_ENTRIES = 250_000_000  # 2 GB in float64


def check_size(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(f"{name} would have shape {shape}, or {math.prod(shape):,} entries; the limit is {MAX_ENTRIES:,}")


def as_array(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(values, dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")
    return array


def as_distribution(name: str, values: ArrayLike, shape: tuple[int, ...], axis: int | None = -1) -> np.ndarray:
    """Probabilities over ``axis``. Sums that are off by float32's rounding are made exact."""
    array = as_array(name, values, shape)
    totals = array.sum(axis, keepdims=True)
    if (array < 0).any():
        raise ValueError(f"{name} has a negative probability")
    if (np.abs(totals - 1) > 1e-5).any():
        raise ValueError(f"{name} must sum to 1; found a sum of {totals.flat[np.abs(totals - 1).argmax()]:g}")
    return array / totals

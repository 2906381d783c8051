"""The few operations that NumPy and torch spell differently.

Acting is several times faster in NumPy, and training needs torch. With these, one formula serves both.
"""

from copy import copy
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch as th

Array: TypeAlias = Any  # a torch tensor, a NumPy array or a NumPy scalar
_NUMPY = (np.ndarray, np.generic)
Module = TypeVar("Module", bound=th.nn.Module)


def namespace(array: Array) -> Any:
    return np if isinstance(array, _NUMPY) else th


def numpy_twin(module: Module) -> Module:
    """A shallow copy whose buffers, at any depth, are NumPy arrays, so that its methods take and return those."""
    twin = copy(module)
    twin.__dict__.update({name: buffer.cpu().numpy() for name, buffer in module.named_buffers(recurse=False)})
    twin.__dict__.update({name: numpy_twin(child) for name, child in module.named_children()})
    return twin


def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype, copy=False) if isinstance(array, _NUMPY) else array.to(getattr(th, dtype))


def at_least(array: Array, low: float) -> Array:
    return np.maximum(array, low) if isinstance(array, _NUMPY) else array.clamp(min=low)


def clip(array: Array, low: Array | float, high: Array | float) -> Array:
    # np.clip spends longer checking its arguments than these two calls take.
    return np.minimum(np.maximum(array, low), high) if isinstance(array, _NUMPY) else array.clamp(low, high)


def largest(array: Array) -> Array:
    """The maximum over the first axis."""
    return np.maximum.reduce(array) if isinstance(array, _NUMPY) else array.amax(0)


def descending(array: Array) -> Array:
    """Sorted along the first axis, largest first."""
    return np.sort(array, 0)[::-1] if isinstance(array, _NUMPY) else array.sort(0, descending=True).values


def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    if isinstance(condition, np.bool_):
        return if_true if condition else if_false
    return namespace(condition).where(condition, if_true, if_false)


def states_last(table: th.Tensor) -> th.Tensor:
    """The same table, with its first axis the last in memory. Sums over a few choices are then five times as fast."""
    return table.transpose(0, -1).contiguous().transpose(0, -1)


def is_recording() -> bool:
    """Whether torch is recording a graph, by export or by tracing. A graph cannot branch on values."""
    return th.compiler.is_exporting() or th.jit.is_tracing()

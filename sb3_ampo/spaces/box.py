"""A Box of floats as real numbers, with no grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ampo.arrays import Array, cast, clip
from sb3_ampo.spaces.actions import ActionLayout

# `action_probabilities` spreads an unbounded side's cells over this many units.
_UNBOUNDED_CELLS = 3.0
_USUAL_HALF_RANGE = 4.0  # nobody writes a placeholder this small


def middle(low: th.Tensor, high: th.Tensor, extent: th.Tensor) -> th.Tensor:
    """The choice nearest to 0 that has room for ``extent`` on both sides."""
    return th.zeros_like(extent).clamp(low + extent, high - extent).where(high > low, 0)


class BoxLayout(ActionLayout):
    """Choices, (batch, n_components), are real numbers: (action − centre) / unit, before the bounds clip it.

    Wide bounds about zero may be placeholders, so there the unit is 1, and `Ranging` finds how much of them to use.
    Scores are (batch, n_components, 2). The inherited grid serves only to report probabilities.
    """

    continuous = True
    limit = math.inf  # the half range that the env was seen to clip the wide entries to
    centre: th.Tensor
    unit: th.Tensor
    declared: th.Tensor  # the lower and the upper bounds, as choices
    low: th.Tensor  # those that learning keeps to
    high: th.Tensor
    edges: th.Tensor  # between the grid's cells, as choices
    least: th.Tensor  # the bounds, as the env has them
    most: th.Tensor

    def __init__(self, space: spaces.Box, sizes: Sequence[int]) -> None:
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        half_range = high / 2 - low / 2
        is_real = (half_range <= _USUAL_HALF_RANGE) | ((low * high.clip(-1, 1) > 0) & np.isfinite(half_range))
        unit = np.where(is_real, half_range, 1.0)
        centre, unit = np.clip(0, low + unit, high - unit), np.where(unit > 0, unit, 1)
        first = np.where(np.isfinite(low), low, centre - _UNBOUNDED_CELLS * unit)
        last = np.where(np.isfinite(high), high, centre + _UNBOUNDED_CELLS * unit)
        super().__init__(spaces.Box(first, last, dtype=np.float64), sizes, packed=False)
        self.space, self.leaves, self.shape = space, {"": space}, space.shape
        self.table_shape, self.n_scores = (self.n_components, 2), 2 * self.n_components
        cells = (self.values.reshape(self.n_components, -1).numpy() - centre[:, None]) / unit[:, None]
        as_choices = {
            "declared": (np.stack([low, high]) - centre) / unit,
            "low": (low - centre) / unit,
            "high": (high - centre) / unit,
            "edges": (cells[:, 1:] + cells[:, :-1]) / 2,
        }
        for name, table in as_choices.items():
            self.register_buffer(name, th.as_tensor(table).float(), persistent=False)
        for name, table in {"centre": centre, "unit": unit, "least": low, "most": high}.items():
            self.register_buffer(name, th.as_tensor(table.astype(np.result_type(space.dtype, np.float32))), persistent=False)

    @property
    def half_range(self) -> th.Tensor:
        """In choices."""
        return (self.high - self.low) / 2

    @property
    def is_wide(self) -> th.Tensor:
        """For each entry, whether its bounds may be placeholders."""
        return self.declared[1] - self.declared[0] > 2.001

    def bounds_within(self, limit: float) -> th.Tensor:
        """Of an env that clips each wide entry to this half range, as near to 0 as it has room for."""
        low, high = self.declared
        reach = (high / 2 - low / 2).clamp(max=limit)
        window = middle(low, high, reach) + th.stack([-reach, reach])
        return window.where(self.is_wide & (high - low > 2 * limit), self.declared)

    def confine(self, limit: float) -> None:
        """One-sided entries keep their bounds: what clips those is often a stock, which a better policy lets grow."""
        two_sided = (self.least < 0) & (self.most > 0)
        self.limit, (self.low, self.high) = limit, self.bounds_within(limit).where(two_sided, self.declared)

    def to_env(self, choices: Array) -> Array:
        actions = clip(choices * self.unit + self.centre, self.least, self.most)
        return cast(actions, self.leaves[""].dtype.name).reshape(-1, *self.shape)

    def to_choices(self, actions: Any) -> th.Tensor:
        return ((self.entries(actions) - self.centre) / self.unit).float()

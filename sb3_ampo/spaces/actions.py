"""Every action space as one table of categorical components, so that no algorithm branches on the space."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ampo.arrays import Array, cast, namespace
from sb3_ampo.spaces.components import MAX_CHOICES, choice_values, is_continuous
from sb3_ampo.spaces.structure import COMPOSITE, by_path, named_leaves, nest

# A demonstrated Box action may lie this share of its range outside the bounds, as a controller's does before it is clipped.
_MAX_OVERSHOOT = 0.5


class ActionLayout(nn.Module):
    """Scores, probabilities and masks are tables of shape (batch, *table_shape).

    That is (batch, n_components, width), with shorter components padded by illegal choices. Very unequal components
    are ``packed`` side by side instead, as (batch, 1, n_choices). Choices, (batch, n_components), index the last axis.
    Whatever works along one component goes through ``each`` or ``pick``, and so holds for both forms.

    :param sizes: the number of choices of each component
    :param interpolated: whether the greedy value of a float Box entry may lie between its bins
    """

    continuous = False
    values: th.Tensor
    first_value: th.Tensor
    first_choice: th.Tensor
    real: th.Tensor
    always_legal: th.Tensor
    flat_positions: th.Tensor

    def __init__(self, space: spaces.Space, sizes: Sequence[int], packed: bool, interpolated: bool = False) -> None:
        super().__init__()
        self.space, self.leaves, self.composite = space, named_leaves(space), isinstance(space, COMPOSITE)
        self.shape: tuple[int, ...] = space.shape or ()
        self.sizes, self.packed, self.interpolated = np.array(sizes), packed, interpolated
        self.n_components, self.width, self.n_choices = len(sizes), max(sizes), sum(sizes)
        self.table_shape = (1, self.n_choices) if self.packed else (self.n_components, self.width)
        self.n_scores = self.table_shape[0] * self.table_shape[1]
        if self.n_scores > MAX_CHOICES:
            raise ValueError(f"The action space needs {self.n_scores:,} scores; the limit is {MAX_CHOICES:,}")
        self.leaf_ends = np.cumsum([math.prod(leaf.shape) for leaf in self.leaves.values()]).tolist()
        self._fill_tables(list(zip(self.leaves.values(), np.split(self.sizes, self.leaf_ends[:-1]), strict=True)))

    def _fill_tables(self, parts: list[tuple[Any, Any]]) -> None:
        sizes, starts = self.sizes, self.sizes.cumsum() - self.sizes
        real = np.ones(self.table_shape, bool) if self.packed else np.arange(self.width) < sizes[:, None]
        self.padded = not real.all()
        self.mask_columns = real.cumsum().reshape(real.shape) - 1  # each cell's place among the real choices
        self.owners = np.arange(self.n_components).repeat(sizes)[self.mask_columns]
        values = np.concatenate([choice_values(leaf, part) for leaf, part in parts])
        # The mask of a hybrid action leaves its Boxes out.
        free = np.concatenate([np.full(part.sum(), isinstance(leaf, spaces.Box)) for leaf, part in parts])
        free &= not free.all()
        self.mask_length = int((~free).sum())
        self.short_mask_columns = ((~free).cumsum() - 1).clip(0)[self.mask_columns]
        members = [np.flatnonzero(sizes == size) for size in np.unique(sizes)] if self.packed else []
        self.groups = [starts[group, None] + np.arange(sizes[group[0]]) for group in members]
        if self.packed:
            self.column_order = np.concatenate([columns.ravel() for columns in self.groups]).argsort()
            self.component_order = np.concatenate(members).argsort()
        tables = {
            "values": values[self.mask_columns].ravel().astype(np.float64 if self.composite else self.space.dtype),
            "first_value": np.arange(self.n_components) * (0 if self.packed else self.width),
            "first_choice": starts * self.packed,
            "real": real,
            "always_legal": free[self.mask_columns],
            "flat_positions": np.flatnonzero(real),
        }
        for name, table in tables.items():
            self.register_buffer(name, th.as_tensor(table), persistent=False)

    def each(self, function: Callable[..., Array], *tables: Array | None) -> Array:
        """``function``, from tables whose last axis is one component to another such table, or to a tuple of them."""
        if not self.packed:
            return function(*tables)
        results = self._by_group(function, tables)
        if isinstance(results[0], tuple):
            return tuple(self._pack(column) for column in zip(*results, strict=True))
        return self._pack(results)

    def pick(self, function: Callable[..., Array], *tables: Array | None) -> Array:
        """Choices, by a ``function`` that gives an index along one component."""
        if not self.packed:
            return function(*tables)
        results = self._by_group(function, tables)
        return namespace(results[0]).concatenate(results, axis=1)[:, self.component_order] + self.first_choice

    def _by_group(self, function: Callable[..., Array], tables: tuple[Array | None, ...]) -> list[Array]:
        return [function(*(None if table is None else table[..., 0, group] for table in tables)) for group in self.groups]

    def _pack(self, results: Any) -> Array:
        rows = [result.reshape(-1, 1, group.size) for result, group in zip(results, self.groups, strict=True)]
        return namespace(rows[0]).concatenate(rows, axis=2)[..., self.column_order]

    def to_env(self, choices: Array) -> Array:
        """Choices as a batch of actions in the space's own shape, dtype and range; for a Tuple or Dict, nested as it is."""
        return self._nest(self.values[choices + self.first_value])

    def between_bins(self, choices: th.Tensor, probabilities: th.Tensor) -> Any:
        """As ``to_env``, but a float Box entry takes the mean of its chosen bin and the two beside it.

        The mean over all bins would land between the peaks of a policy that has two. A bin at a bound stays there.
        """
        ranks, last = choices - self.first_choice, choices.new_tensor(self.sizes - 1)
        inner = (ranks > 0) & (ranks < last) & ranks.new_tensor(self._of_components(is_continuous)).bool()
        cells = th.stack([choices + self.first_value + side * inner for side in (-1, 0, 1)], -1)
        values, shares = self.values[cells], probabilities.flatten(1).gather(1, cells.flatten(1)).reshape(cells.shape)
        shift = ((values - values[..., 1:2]) * shares).sum(-1) / shares.sum(-1)
        return self._nest(values[..., 1] + shift.to(values.dtype))

    def _of_components(self, describe: Callable[[Any], Any]) -> np.ndarray:
        """What ``describe`` says of a leaf, or of each of its entries, for each component."""
        return np.concatenate([np.broadcast_to(describe(leaf), leaf.shape).ravel() for leaf in self.leaves.values()])

    def _nest(self, values: Array) -> Any:
        if not self.composite:
            return values.reshape(-1, *self.shape)
        bounds = zip(self.leaves.values(), [0, *self.leaf_ends], self.leaf_ends, strict=False)
        return nest(self.space, (cast(values[:, a:b], leaf.dtype.name).reshape(-1, *leaf.shape) for leaf, a, b in bounds))

    def for_each_env(self, actions: Any) -> np.ndarray:
        """The result of ``to_env`` as an array whose first axis is the env, which is what a VecEnv steps with."""
        if not self.composite:
            return actions.cpu().numpy() if isinstance(actions, th.Tensor) else actions
        leaves = [th.as_tensor(leaf).cpu().numpy() for leaf in by_path(actions, self.leaves).values()]
        return np.fromiter((nest(self.space, iter(row)) for row in zip(*leaves, strict=True)), object)

    def to_choices(self, actions: Any) -> th.Tensor:
        """A batch of actions, in the form of ``to_env`` or of ``for_each_env``, as the nearest choices."""
        distances = (self.values.reshape(self.table_shape).double() - self.entries(actions)[:, self.owners]).abs()
        return self.pick(lambda table: table.argmin(-1), distances.masked_fill(~self.real, th.inf))

    def check_actions(self, actions: Any, choices: th.Tensor) -> None:
        """Refuse what ``to_choices`` has rounded although it is no Box action, and what lies far outside a Box."""
        entries = self.entries(actions).cpu().numpy()
        low = self._of_components(lambda leaf: getattr(leaf, "low", np.nan)).astype(float)
        high = self._of_components(lambda leaf: getattr(leaf, "high", np.nan)).astype(float)
        slack = _MAX_OVERSHOOT * np.where(np.isfinite(high - low), high - low, 1.0)
        fits = np.isfinite(entries) & (entries >= low - slack) & (entries <= high + slack)
        if not self.continuous:
            fits |= entries == self.values[choices + self.first_value].cpu().numpy()
        if not fits.all():
            row = int(fits.all(1).argmin())
            raise ValueError(f"The action in row {row} of actions, {entries[row]}, lies outside the action space {self.space}")

    def entries(self, actions: Any) -> th.Tensor:
        """(batch, n_components)."""
        if self.composite and isinstance(actions, np.ndarray | list):
            rows = [by_path(action, self.leaves) for action in actions]
            actions = {path: np.array([row[path] for row in rows]) for path in self.leaves}
        found = by_path(actions, self.leaves)
        columns = []
        for (path, leaf), size in zip(self.leaves.items(), np.diff([0, *self.leaf_ends]), strict=True):
            column = found[path] if isinstance(found[path], th.Tensor) else th.as_tensor(np.asarray(found[path]))
            if column.ndim == 0 or column.shape[1:].numel() != size:
                raise ValueError(f"Actions of shape {tuple(column.shape)} are not a batch from {leaf}")
            columns.append(column.detach().reshape(-1, size).to(self.real.device, th.float64))
        return th.cat(columns, 1)

    def flatten(self, padded: th.Tensor) -> th.Tensor:
        """A table as (batch, n_choices), the layout of sb3-contrib's masks."""
        return padded.flatten(1)[:, self.flat_positions]

    def legal(self, flat_masks: Array) -> Array:
        """Boolean masks, (batch, mask_length) or (batch, n_choices), as a table."""
        if flat_masks.shape[1] == self.n_choices:
            return flat_masks[:, self.mask_columns] & self.real
        return (flat_masks[:, self.short_mask_columns] | self.always_legal) & self.real

    def stranded(self, legal: Array) -> Array:
        """True throughout each component that has no legal choice."""
        return self.each(lambda table: ~(table | table.any(-1)[..., None]), legal) & self.real

    def read_masks(self, masks: Any, batch_size: int) -> np.ndarray:
        """A user's masks, checked, as a table. Call it on a ``numpy_twin``. One mask may stand for the whole batch."""
        expected = f"expected length {self.mask_length}"
        try:
            flat = np.asarray(masks.cpu() if isinstance(masks, th.Tensor) else masks)
        except ValueError:
            flat = np.array(None)
        if flat.dtype.kind not in "biuf" and not all(isinstance(entry, bool | int | np.bool_) for entry in flat.flat):
            raise ValueError(f"Action masks must be flat arrays, true where an action is legal ({expected}); got {masks!r}")
        length = self.n_choices if flat.shape[-1:] == (self.n_choices,) else self.mask_length
        one_for_all = flat.shape in ((length,), (1, length))
        if not one_for_all and (flat.size != batch_size * length or (batch_size > 1 and len(flat) != batch_size)):
            raise ValueError(f"Action masks have shape {flat.shape}; {expected} for each of {batch_size} observations")
        legal = self.legal(flat.astype(bool, copy=False).reshape(-1, length))
        if self.stranded(legal).any() if self.packed else not legal.any(-1).all():
            raise ValueError(f"An action mask has no legal action: each component needs one ({expected})")
        return legal if len(legal) == batch_size else legal.repeat(batch_size, 0)


def sample_choices(probabilities: Array, uniforms: Array) -> Array:
    """Inverse-CDF sampling over the last axis, by the first of the ``uniforms`` in [0, 1) along it."""
    cumulative = probabilities.cumsum(-1)
    # Scaling by the total keeps rounding from ever reaching a trailing action of probability 0.
    return (cumulative <= uniforms[..., :1] * cumulative[..., -1:]).sum(-1)


def as_columns(choices: th.Tensor, table: th.Tensor) -> th.Tensor:
    """Choices in the shape that gathers from, or scatters into, the last axis of a table of either form."""
    return choices.unsqueeze(-1 if table.shape[1] == choices.shape[1] else 1)

"""Keeping a table's policy able to learn: a floor under its entropy, and a bound on the gaps between its scores."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import torch as th
from scipy.optimize import brentq

from sb3_ampo.mirror_maps.base import centre

if TYPE_CHECKING:
    from sb3_ampo.learning.heads.table import TableHead


def solve_decay(old: "TableHead", targets: Callable[[float], th.Tensor], floor: float, most: float) -> float:
    """The least decay, up to ``most``, at which ``targets(decay)`` keep the entropy at ``floor`` times the largest."""
    largest = old.entropy(old.uniform())

    @cache
    def entropy(decay: float) -> float:
        return old.entropy(old.with_scores(targets(decay)).probabilities)

    if entropy(0.0) >= floor * largest:
        return 0.0
    if not entropy(most) > floor * largest:
        return most
    return brentq(lambda decay: entropy(decay) - floor * largest, 0.0, most, xtol=2e-3)


def bound_gaps(old: "TableHead", targets: th.Tensor, widest: float) -> th.Tensor:
    """Lift each target to within ``widest`` of its component's best, so that any action can come back in a few steps."""
    lifts = old.only_legal((_best(old, targets) - widest - targets).clamp(min=0))
    # Less their mean under π, as the advantages are. Any other level would move a settled policy's targets at every step,
    # and the fit follows the likely choices first.
    return old.only_legal(targets + old.layout.each(centre, lifts, old.probabilities))


def _best(old: "TableHead", scores: th.Tensor) -> th.Tensor:
    scores = scores if old.legal is None else scores.masked_fill(~old.legal, -th.inf)
    return old.layout.each(lambda table: table.amax(-1, keepdim=True).expand_as(table), scores)

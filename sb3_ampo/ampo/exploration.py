"""Keeping the policy able to learn: limits on its entropy, and a bound on the gaps between its scores."""

from collections.abc import Callable

import torch as th

from sb3_ampo.learning.table import PolicyTable
from sb3_ampo.mirror_maps import MirrorMap

_SHARPENING = 0.01
_TRIALS = 3


def solve_decay(
    mirror_map: MirrorMap, old: PolicyTable, targets: Callable[[float], th.Tensor], floor: float, ceiling: float, most: float
) -> float:
    """The least decay, up to ``most``, at which ``targets(decay)`` keep the entropy at the floor.

    Above the ceiling it is slightly negative. Both are shares of the largest possible entropy.
    """
    largest = old.entropy(old.uniform())
    wanted = floor * largest

    def surplus(decay: float) -> float:
        return old.entropy(old.layout.each(mirror_map.project_with_dual, targets(decay), old.legal)[0]) - wanted

    low, high = 0.0, most
    if (at_low := surplus(low)) >= 0:
        return -_SHARPENING if ceiling < 1 and at_low + wanted > ceiling * largest else low
    if (at_high := surplus(high)) <= 0:
        return high
    # The entropy is nearly linear over so short a range, so false position needs few trials.
    for _ in range(_TRIALS):
        decay = low + (high - low) * at_low / (at_low - at_high)
        if abs(found := surplus(decay)) < 1e-3 * wanted:
            break
        low, at_low, high, at_high = (decay, found, high, at_high) if found < 0 else (low, at_low, decay, found)
    return decay


def decay_scores(old: PolicyTable, scores: th.Tensor, decay: float) -> th.Tensor:
    """Shrink the scores by a share. A negative one widens only their gaps, or their common level would grow without end."""
    return (1 - decay) * scores if decay >= 0 else scores + decay * (_best(old, scores) - scores)


def bound_gaps(old: PolicyTable, targets: th.Tensor, widest: float) -> th.Tensor:
    """Lift each target to within ``widest`` of its component's best, so that any action can come back in a few steps."""
    return old.only_legal(targets.maximum(_best(old, targets) - widest))


def _best(old: PolicyTable, scores: th.Tensor) -> th.Tensor:
    scores = scores if old.legal is None else scores.masked_fill(~old.legal, -th.inf)
    return old.layout.each(lambda table: table.amax(-1, keepdim=True).expand_as(table), scores)

"""Costs that run away, as a squared distance does while an unstable system drifts off."""

import math

import torch as th

from sb3_ampo.learning.transitions import Transitions

_LOW_QUANTILE = 0.1


def damping(steps: Transitions, tolerance: float) -> th.Tensor:
    """For each row, from 0 to 1: the factor that brings its errors and its advantages down to the size of a calm state's.

    Otherwise the far states would take all of both fits, and leave none for those that a good policy stays in. A row is
    judged by the cost of the step before it, so nothing that its own action brings about counts any less.

    :param tolerance: nothing is damped unless the costs that last have a root mean square of so many calm ones
    """
    costs = steps.rewards.max() - steps.rewards
    before, follows, starts = costs.roll(1), steps.continues.roll(1), steps.episode_steps == 0
    lasting = (costs.minimum(before) * follows).double().square().mean().sqrt().item()
    calm = costs[starts].mean().nan_to_num(0).item()
    if lasting > tolerance * calm:  # an episode may start with no cost at all
        positive = costs[costs > 0]
        calm = max(calm, positive.kthvalue(math.ceil(_LOW_QUANTILE * len(positive))).values.item())
    if not lasting > tolerance * calm:
        return th.ones_like(costs)
    before = before.where(follows, costs.max() * ~starts)  # a stretch's first row may be as far out as any
    return (calm / before).clamp(max=1)

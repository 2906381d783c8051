"""A last step at which episodes terminate, and which the observations give no sign of."""

import torch as th

from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.learning.regression import explained_shares
from sb3_ampo.returns import reverse_scan
from sb3_ampo.spaces.observations import spaced

_LEAST_ENDS = 3


def hidden_deadline(batch: Batch) -> th.Tensor | None:
    """The rows at such a step, if most terminations are there. Where the features tell the time, the critic can learn it."""
    steps = batch.backup.steps
    last = steps.episode_steps == steps.episode_steps.max()
    if not steps.terminated[last].all() or last.sum() < max(int(steps.terminated.sum()) / 2, _LEAST_ENDS):
        return None
    rows = spaced(len(batch))
    features, clock = batch.features[rows].double(), steps.episode_steps[rows, None].double()
    if 2 * features.shape[1] > len(features) or last.all():  # a fit would explain any clock, or there is none
        return None
    return last if explained_shares(features - features.mean(0), clock - clock.mean()) < 0.5 else None


def allow_for_deadline(batch: Batch) -> None:
    """Take the drop in value at such an end out of the targets. As noise, it would drown the advantages.

    It is a control variate: one constant is added to the rewards there, and another to every target so that their mean stays.
    """
    if (last := hidden_deadline(batch)) is None:
        return
    backup, weights, ends = batch.backup, batch.weights / batch.weights.sum(), last.float()
    bonus = -ends * ((weights * ends) @ batch.td_errors) / (weights @ ends)
    carried = reverse_scan(bonus, backup.discounts * backup.traces)
    batch.returns += carried - weights @ carried
    for column in (batch.one_step_returns, batch.td_errors):
        column += bonus - weights @ bonus

"""Episodes that all terminate at one step, which the observations give no sign of."""

import torch as th

from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.learning.regression import explained_shares
from sb3_ampo.returns import reverse_scan

_LEAST_ENDS, _JUDGED_ROWS = 3, 1024


def is_hidden_deadline(batch: Batch) -> bool:
    """Where the features tell the time, the critic can learn the true values, and is left to."""
    steps = batch.backup.steps
    if steps.terminated.sum() < _LEAST_ENDS or not th.equal(
        steps.terminated, steps.episode_steps == steps.episode_steps.max()
    ):
        return False
    rows = slice(None, None, -(-len(batch) // _JUDGED_ROWS))
    features, clock = batch.features[rows].double(), steps.episode_steps[rows, None].double()
    if 2 * features.shape[1] > len(features) or steps.terminated.all():  # a fit would explain any clock, or there is none
        return False
    return explained_shares(features - features.mean(0), clock - clock.mean()).item() < 0.5


def allow_for_deadline(batch: Batch) -> None:
    """Take the drop in value at such an end out of the targets. As noise, it would drown the advantages.

    That adds one constant to the last reward of every episode, and another to every target so that their mean stays.
    Neither changes which policy is best.
    """
    if not is_hidden_deadline(batch):
        return
    backup, weights = batch.backup, batch.weights / batch.weights.sum()
    ends = backup.steps.terminated.float()
    bonus = -ends * ((weights * ends) @ batch.td_errors) / (weights @ ends)
    carried = reverse_scan(bonus, backup.discounts * backup.traces)
    batch.returns += carried - weights @ carried
    for column in (batch.one_step_returns, batch.td_errors):
        column += bonus - weights @ bonus

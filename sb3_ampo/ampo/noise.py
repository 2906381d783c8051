"""Learning from rewards that are mostly noise."""

import torch as th

from sb3_ampo.ampo.critic import Critic
from sb3_ampo.ampo.critic_fit import decay_weights
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.learning.settings import Settings

_ALL_NOISE = 0.5  # the mean product of signs of two normal variables that share half their variance


def reward_noise(critic: Critic, batch: Batch, n_latest: int) -> float:
    """From 0 to 1: how far the critic's errors on new steps follow their rewards.

    Only signs count, so that one rare reward does not pass for noise. A blank critic's errors follow any rewards.
    """
    if critic.is_blank:
        return 0.0
    pair = th.stack([batch.backup.steps.rewards[:n_latest], batch.td_errors[:n_latest]])
    agreement = (pair - pair.median(1, keepdim=True).values).sign().prod(0).mul(batch.damping[:n_latest]).mean().item()
    return min(max(agreement / _ALL_NOISE, 0), 1) ** 4


@th.no_grad()
def allow_for_noise(critic: Critic, batch: Batch, n_latest: int, s: Settings) -> float:
    """Keep the coming fit from learning the noise by heart, and give the share of the default divergence that is left.

    The critic's weights decay, and its targets move toward those of one step, which hold the noise of only one reward.
    """
    if not (s.shrinkage or s.wariness):
        return 1.0
    noise = reward_noise(critic, batch, n_latest)
    decay_weights(critic.parameters(), s.shrinkage * noise, n_latest, s)
    batch.returns.lerp_(batch.one_step_returns, s.wariness * noise)
    return 1 - s.wariness * noise

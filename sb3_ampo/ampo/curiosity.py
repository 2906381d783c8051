"""A drive toward what is new. It has a critic of its own, so the env's rewards and their Q never see it."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from torch import nn

from sb3_ampo.ampo.critic import Critic
from sb3_ampo.ampo.evaluation import Batch, clipped
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.ampo.soap import Soap
from sb3_ampo.learning.backprop import readout_error
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.heads import QEstimate
from sb3_ampo.learning.novelty import Frontier, novelty
from sb3_ampo.learning.scarcity import gains, hard_costs, scarcity
from sb3_ampo.learning.settings import Settings

_WIDTHS = [64, 64]
_RATE = 1.5e-3
_FADED = 0.1  # a weight below this is not worth the work
_NEED_RATE = 0.2
_SIGNAL_GAIN = 2.0
_ENOUGH_FINDS = 10  # so many halve the need
_GUIDANCE_OF_COSTS = 15  # where as many are hard as easy
_MAX_COUNTS = 2**18


class NoveltyCritic(nn.Module):
    """Learns the returns of a bonus for rare states. It is centred, so ending an episode neither pays nor costs."""

    value_moments: th.Tensor

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        kind: Any = type(policy.critic)
        self.critic: Critic = kind(policy.features_dim, policy.layout, _WIDTHS, nn.ReLU, layer_norm=True)
        self.register_buffer("value_moments", th.zeros(2, dtype=th.float64))

    def q_values(self, batch: Batch, fitter: Fitter, rng: np.random.Generator) -> tuple[th.Tensor, float]:
        """Also how far they stand out from the noise of the bonus. Where actions lead nowhere new, that is little."""
        critic, backup, steps = self.critic, batch.backup, batch.backup.steps
        bonus, rows = novelty(backup.features, steps.continues, rng), slice(len(steps))
        rewards = steps.following(*(bonus - bonus.mean()).tensor_split([len(steps)]))
        _, errors, _, returns = backup.run(critic, backup.features, rewards, 0.0, rng)
        critic.track(self.value_moments, returns, th.ones_like(returns))
        critic.follow(batch.old)
        columns = critic.inputs_and_readout(backup.features[rows], critic.describe(backup.policy.rows(rows), steps.choices))
        fitter.regress(critic, readout_error, *columns, critic.normalised(returns))
        with th.no_grad():
            q_values = batch.old.advantages(critic.action_values(batch.features, batch.old, rng)[1])
        return q_values, _SIGNAL_GAIN * batch.old.spread(q_values) / (errors.square().mean().sqrt().item() or math.inf)


class Curiosity(nn.Module):
    """Its weight fades with the steps learned, and sooner once the env's own rewards show the way."""

    finds: th.Tensor  # how often a gain has followed a step with none
    need: th.Tensor  # from 0 to 1

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        space, layout = policy.observation_space, policy.layout
        n_states = int(space.n) if isinstance(space, spaces.Discrete) and not (layout.continuous or policy.recurrent) else 0
        self.frontier = Frontier(n_states, layout.table_shape) if 0 < n_states * layout.n_scores <= _MAX_COUNTS else None
        self.learner = NoveltyCritic(policy) if self.frontier is None else None
        self.register_buffer("finds", th.zeros(()))
        self.register_buffer("need", th.zeros(()))
        self.to(policy.device)
        self.optimizer = Soap([{"params": list(self.parameters())}], _RATE)  # type: ignore[list-item]

    def steer(
        self, q: QEstimate, batch: Batch, n_latest: int, s: Settings, rng: np.random.Generator, logger: Logger
    ) -> QEstimate:
        """``q`` with the advantages of novelty added."""
        if s.curiosity >= _FADED:
            gained = gains(batch.backup.steps)[:n_latest]
            self.finds += (gained[1:] & ~gained[:-1]).sum()
            self.need.lerp_(0.5 ** (self.finds / _ENOUGH_FINDS) * _need(q, batch, s), _NEED_RATE)
        weight, old = s.curiosity * self.need.item(), batch.old
        if weight >= _FADED:
            if self.learner is None:
                q_values, promise = _counted_values(self.frontier, batch, n_latest)
            else:
                fitter = Fitter(self.optimizer, len(batch.backup.steps), s.batch_size, None, rng)
                q_values, promise = self.learner.q_values(batch, fitter, rng)
            advantages = old.advantages(q_values)
            weight *= min(promise, 1.0) * ((spread := old.spread(advantages)) > 0)
        logger.record("train/curiosity", weight * (weight >= _FADED))
        if not weight >= _FADED:  # NaN too, which the step's own check reports
            return q
        length, unit = math.hypot(1, weight), q.spread or 1.0
        values = q.values + weight * unit / spread * clipped(old, advantages, s)
        return q._replace(values=values / length, sampled_error=q.sampled_error / length, spread=unit)


def _counted_values(frontier: Any, batch: Batch, n_latest: int) -> tuple[th.Tensor, float]:
    """The frontier's preferences, and how much is left to find."""
    steps, policy = batch.backup.steps, batch.backup.policy
    states, finals, chosen = (
        part.ravel().long() % len(frontier.visits)
        for part in (steps.observations, steps.final_observations, batch.observations)
    )
    head: Any = policy.rows(slice(len(steps)))
    taken = head.taken(steps.choices)
    # What cannot be chosen counts as tried.
    tried = taken if head.legal is None else taken + ~head.legal
    frontier.visits.index_add_(0, states[:n_latest], tried[:n_latest])
    best = gains(steps) & (steps.rewards == steps.rewards.max())
    frontier.plan(states, taken, steps.following(states, finals), steps.terminated, best)
    return frontier.preferences(chosen), frontier.promise(chosen)


def _need(q: QEstimate, batch: Batch, s: Settings) -> float:
    """Near 1 while rewards are scarce, costs are easy to avoid, and a state's value stands out no more than an advantage."""
    widest = batch.old.advantages(q.values).abs().flatten(1).amax(1)
    if not widest.any():
        return 1.0
    steps, layout, typical = batch.backup.steps, batch.old.layout, batch.values.median()
    contrast = (batch.values - typical).abs().median() + typical.clamp(min=0)
    guidance, scarce = (contrast / (q.unit * widest[widest > 0].median())).item(), scarcity(steps, layout)
    if s.curiosity * scarce >= _FADED:
        hard = hard_costs(steps, batch.backup.features, layout)
        guidance = max(guidance, _GUIDANCE_OF_COSTS * hard / max(1 - hard, 1e-6))
    return scarce / (1 + min(guidance / s.guidance, 1e6) ** 4)

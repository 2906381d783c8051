"""A drive toward what is new. It has a critic of its own, so the env's rewards and their Q never see it."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from torch import nn

from sb3_ampo.ampo.evaluation import Backup, Batch
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.ampo.soap import Soap
from sb3_ampo.learning.backprop import readout_error
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.heads import QEstimate
from sb3_ampo.learning.memory import without_memory
from sb3_ampo.learning.novelty import novelty
from sb3_ampo.learning.settings import Settings
from sb3_ampo.spaces.components import is_continuous

_WIDTHS = [64, 64]
_RATE = 1.5e-3
_FADED = 0.1  # a weight below this is not worth the work
_NEED_RATE = 0.2
_JUDGED_ROWS = 256


class Curiosity(nn.Module):
    """Its weight fades with the steps learned, and sooner once the env's own rewards tell most states apart."""

    value_moments: th.Tensor
    visits: th.Tensor
    need: th.Tensor  # from 0 to 1

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        kind: Any = type(policy.critic)
        self.critic: Critic = kind(policy.features_dim, policy.layout, _WIDTHS, nn.ReLU, layer_norm=True)
        self.register_buffer("value_moments", th.zeros(2, dtype=th.float64))
        self.register_buffer("need", th.zeros(()))
        space = policy.observation_space
        self.register_buffer("visits", th.zeros(int(space.n) if isinstance(space, spaces.Discrete) else 0))
        self.to(policy.device)
        self.optimizer = Soap(self.parameters(), _RATE)

    def steer(
        self, q: QEstimate, batch: Batch, n_latest: int, s: Settings, rng: np.random.Generator, logger: Logger
    ) -> QEstimate:
        """``q`` with the advantages of novelty added."""
        if s.curiosity >= _FADED:
            self.need.lerp_(self.need.new_tensor(_need(q, batch, s)), _NEED_RATE)
        weight = s.curiosity * self.need.item()
        logger.record("train/curiosity", weight * (weight >= _FADED))
        if weight < _FADED:
            return q
        advantages = self._advantages(batch, self._bonus(batch.backup, n_latest, rng), s, rng)
        if not advantages.any():
            return q
        length, unit = math.hypot(1, weight), q.spread or 1.0
        return q._replace(
            values=(q.values + weight * unit * advantages) / length, sampled_error=q.sampled_error / length, spread=unit
        )

    def _bonus(self, backup: Backup, n_latest: int, rng: np.random.Generator) -> th.Tensor:
        """1/√(visits) of each state. A Discrete observation's are counted, and others' are estimated from the batch."""
        if not len(self.visits):
            return novelty(backup.features, backup.steps.continues, rng)
        observations = (backup.steps.observations, backup.steps.final_observations)
        states = th.cat([without_memory(part).ravel() for part in observations]).long() % len(self.visits)
        self.visits += states[:n_latest].bincount(minlength=len(self.visits))
        return (1 + self.visits[states]).rsqrt()

    def _advantages(self, batch: Batch, bonus: th.Tensor, s: Settings, rng: np.random.Generator) -> th.Tensor:
        """Fit the critic to the returns of a centred bonus, so that ending an episode neither pays nor costs."""
        critic, backup, old, steps = self.critic, batch.backup, batch.old, batch.backup.steps
        bonus = bonus - bonus.mean()
        returns = backup.run(
            critic, backup.features, steps.following(bonus[: len(steps)], bonus[len(steps) :]), 0.0, rng
        ).returns
        critic.track(self.value_moments, returns)
        critic.follow(old)
        actions = critic.describe(backup.policy.rows(slice(len(steps))), steps.choices)
        fitter = Fitter(self.optimizer, len(steps), s.batch_size, None, rng)
        columns = critic.inputs_and_readout(backup.features[: len(steps)], actions)
        fitter.regress(critic, readout_error, *columns, critic.normalised(returns))
        with th.no_grad():
            advantages = old.advantages(critic.action_values(batch.features, old, rng)[1])
        spread = old.spread(advantages)
        limit = (s.advantage_clip or math.inf) * spread
        return advantages.clamp(-limit, limit) / spread if spread > 0 else advantages


def _poverty(rewards: th.Tensor, actions: th.Tensor | None) -> float:
    """Near 1 where the rewards take only a few values, or are a cost of the Box ``actions``. Then they point nowhere."""
    repeated = 1 - len(rewards.unique()) / len(rewards)
    if actions is None:
        return repeated
    terms, centred = th.cat([actions, actions**2, actions.abs()], 1).double().cpu(), (rewards - rewards.mean()).double().cpu()
    terms = terms - terms.mean(0)
    explained = terms @ th.linalg.lstsq(terms, centred[:, None], driver="gelsd").solution
    return max(repeated, (explained.square().sum() / centred.square().sum()).nan_to_num(1).item())


def _need(q: QEstimate, batch: Batch, s: Settings) -> float:
    """Near 1 while the rewards are poor, and a typical state's value stands out no more than an action's advantage does."""
    widest = batch.old.advantages(q.values).abs().flatten(1).amax(1)
    if not widest.any():
        return 1.0
    typical, steps, layout = batch.values.median(), batch.backup.steps, batch.old.layout
    contrast = (batch.values - typical).abs().median() + typical.clamp(min=0)
    guidance = (contrast / (q.unit * widest[widest > 0].median())).item()
    actions = layout.entries(layout.to_env(steps.choices[:_JUDGED_ROWS])) if is_continuous(layout.space) else None
    return _poverty(steps.rewards[:_JUDGED_ROWS], actions) ** 4 / (1 + min(guidance / s.guidance, 1e6) ** 4)

"""Policy evaluation: from a batch of experience to Q^t at every action, for any kind of critic."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ampo.ampo.critic import Critic
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.heads import Head, QEstimate, policy_at
from sb3_ampo.learning.heads.table import uniform_share
from sb3_ampo.learning.memory import in_sequence
from sb3_ampo.learning.randomness import permutation
from sb3_ampo.learning.replay import contradiction
from sb3_ampo.learning.runaway import damping
from sb3_ampo.learning.settings import Settings
from sb3_ampo.learning.transitions import LEAST_LOG_PROB, Estimates, Transitions
from sb3_ampo.returns import lambda_returns, retrace_cuts
from sb3_ampo.spaces.observations import take


class Targets(NamedTuple):
    values: th.Tensor
    td_errors: th.Tensor  # of Q, over one step
    one_step_returns: th.Tensor
    returns: th.Tensor


@dataclass
class Backup:
    """Retrace(λ) over some steps, for any critic and any rewards. Its rows are the steps, then the final observations."""

    steps: Transitions
    features: th.Tensor
    policy: Head  # π^t
    discounts: th.Tensor
    traces: th.Tensor

    @th.no_grad()
    def run(
        self,
        critic: Critic,
        inputs: th.Tensor,
        rewards: th.Tensor,
        caution: float,
        rng: np.random.Generator,
        twin: Critic | None = None,
        pessimism: float = 0.0,
    ) -> Targets:
        """:param pessimism: the share of the way that V goes down to the twin's, where that is lower"""
        second = None
        if twin is not None and pessimism and not twin.is_blank:  # at the same draws, or their noise would count as doubt
            second = twin.backup_values(inputs, self.policy, self.steps.choices[:1], deepcopy(rng)).values
        values, q_taken, deviations = critic.backup_values(inputs, self.policy, self.steps.choices, rng)
        if second is not None:
            values = values.lerp(values.minimum(second), pessimism)
        values, n_rows = values - caution * deviations, len(rewards)
        following = self.steps.following(values[:n_rows], values[n_rows:])
        returns = lambda_returns(rewards, self.discounts, following, q_taken, self.traces)
        one_step = rewards + self.discounts * following
        return Targets(values[:n_rows], one_step - q_taken, one_step, returns)


@dataclass
class Batch:
    """An update's data, evaluated before any weight moves. The latest rollout's rows come first."""

    observations: Any
    features: th.Tensor
    choices: th.Tensor
    weights: th.Tensor  # in the critic's fit
    damping: th.Tensor  # of the errors and the advantages, where costs run away
    old: Head  # π^t
    log_ratios: th.Tensor  # of π^t to the policy that acted
    values: th.Tensor
    td_errors: th.Tensor  # of Q, over one step
    one_step_returns: th.Tensor
    returns: th.Tensor
    backup: Backup  # of all rows, also once some are left out

    def __len__(self) -> int:
        return len(self.returns)

    def rows(self, rows: th.Tensor | slice) -> "Batch":
        columns = {name: take(value, rows) for name, value in vars(self).items() if name not in ("old", "backup")}
        return replace(self, old=self.old.rows(rows), **columns)

    def thinned(self, n_latest: int, n_rows: int, rng: np.random.Generator, run_length: int) -> "Batch":
        """The latest rollout, and enough of the other rows to make ``n_rows``."""
        if len(self) <= n_rows:
            return self
        device = self.returns.device
        others = n_latest + permutation(len(self) - n_latest, rng, device, run_length)[: n_rows - n_latest]
        return self.rows(th.cat([th.arange(n_latest, device=device), others]))

    def estimates(self, rollout: Transitions) -> Estimates:
        return Estimates(self.values[: len(rollout)], self.returns[: len(rollout)], rollout.log_probs)


def acted_log_probs(policy: AMPOPolicy, rollout: Transitions) -> th.Tensor:
    """Of the choices in a rollout that the policy, as it stands, has collected."""
    scores = policy.over_all(policy.scores, in_sequence(rollout).observations)
    return policy_at(policy, scores, rollout.legal).log_prob(rollout.choices).clamp(min=LEAST_LOG_PROB)


@th.no_grad()
def evaluate(
    policy: AMPOPolicy,
    steps: Transitions,
    state_weights: th.Tensor,
    s: Settings,
    rng: np.random.Generator,
    twin: Critic | None = None,
) -> Batch:
    """π^t on every state, and the Retrace(λ) estimate of Q^t at every taken action."""
    steps, n_rows = in_sequence(steps), len(steps)
    observations = (steps.observations, steps.final_observations)
    features = policy.over_all(policy.critic_features, *observations)
    shared = policy.scores_read_critic_features
    scores = in_chunks(policy.scores_from, features) if shared else policy.over_all(policy.scores, *observations)
    # A final observation's mask is gone, since the env has moved on.
    legal = None if steps.legal is None else th.cat([steps.legal, policy.layout.real.expand_as(scores[n_rows:])])
    everywhere = policy_at(policy, scores, legal, th.nn.functional.pad(state_weights, (0, len(scores) - n_rows)))
    old = everywhere.rows(slice(n_rows))
    log_ratios = old.log_prob(steps.choices) - steps.log_probs
    traces = s.gae_lambda * retrace_cuts(log_ratios, s.ratio_power) * steps.continues
    backup = Backup(steps, features, everywhere, s.gamma * ~steps.terminated, traces)
    targets = backup.run(policy.critic, policy.critic_inputs(features), steps.rewards, s.caution, rng, twin, s.pessimism)
    factors = damping(steps, s.runaway)
    weights = steps.weights * factors.square() / factors.square().mean()
    return Batch(steps.observations, features[:n_rows], steps.choices, weights, factors, old, log_ratios, *targets, backup)


def replay_contradiction(policy: AMPOPolicy, batch: Batch, n_latest: int) -> float:
    """Of the oldest third of the replayed rows. Over all of them, the errors of the last fit cancel."""
    batch = batch.rows(slice((len(batch) + 2 * n_latest) // 3))
    actions = policy.critic.describe(batch.old, batch.choices)
    keys = th.cat([batch.features, actions / (actions.std(0, correction=0).amax() + 1e-12)], 1)
    return contradiction(keys, batch.damping * batch.td_errors, n_latest)


@th.no_grad()
def estimate_q(policy: AMPOPolicy, batch: Batch, s: Settings, rng: np.random.Generator) -> QEstimate:
    """The fitted critic's outputs as the Q of the score target."""
    old = batch.old
    values, q_values = policy.critic.action_values(policy.critic_inputs(batch.features), old, rng)
    advantages = old.advantages(q_values)
    missed, least_decay = _sampled_error(batch, advantages, s)
    advantages, missed = (batch.damping[:, None, None] * part for part in (advantages, missed))
    spread = old.advantage_spread(advantages, batch.damping * (batch.returns - values))
    advantages = clipped(old, advantages, s)
    q_values = advantages if s.baseline else old.advantages(advantages, values)
    if s.normalize_advantage and spread > 0:
        return QEstimate(q_values / spread, missed / spread, 1.0, spread, least_decay)
    return QEstimate(q_values, missed, spread, 1.0, least_decay)


def _sampled_error(batch: Batch, advantages: th.Tensor, s: Settings) -> tuple[th.Tensor | float, float]:
    """What the target takes of the returns' difference from the critic, and the least decay that goes with it.

    Left to the default, it takes less where the noise would drown the advantages, as it does when one step matters little.
    """
    wanted = s.sampling if s.doubly_robust is None else s.doubly_robust
    if not wanted or uniform_share(s.action_weighting) is None:
        return 0.0, 0.0
    old = batch.old
    errors = batch.returns - batch.values - (old.contrast(batch.choices) * advantages).sum((1, 2))
    missed = old.sampled_q(batch.choices, errors, batch.log_ratios.exp())
    if s.doubly_robust:
        return missed, 0.0
    share = min(s.sampling * (old.spread(advantages) / (old.spread(missed) or math.inf)) ** 2, 1.0)
    return share * missed, share * s.sampled_decay


def clipped(old: Head, advantages: th.Tensor, s: Settings) -> th.Tensor:
    if s.advantage_clip is None:
        return advantages
    limit = s.advantage_clip * old.spread(advantages)
    return advantages.clamp(-limit, limit)

"""Policy evaluation: from a batch of experience to Q^t at every action, for any kind of critic."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.common.distribution import log_probability
from sb3_ampo.learning.backprop import can_backprop, readout_error
from sb3_ampo.learning.fitting import Fitter, in_chunks
from sb3_ampo.learning.table import PolicyTable
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.returns import lambda_returns
from sb3_ampo.spaces.observations import take

_MOMENTS_RATE = 0.2
# A rare action's one sample would otherwise drown the rest of the regression in noise.
MAX_IMPORTANCE_WEIGHT = 10.0


@dataclass
class Batch:
    """An update's data, evaluated before any weight moves. The latest rollout's rows come first."""

    observations: Any
    choices: th.Tensor
    table: PolicyTable  # π^t
    log_probs: th.Tensor  # of the taken actions, under the policy that acted
    log_ratios: th.Tensor  # of π^t to that policy
    values: th.Tensor
    q_taken: th.Tensor
    returns: th.Tensor

    def __len__(self) -> int:
        return len(self.returns)

    def rows(self, rows: th.Tensor | slice) -> "Batch":
        return Batch(
            **{name: value.rows(rows) if name == "table" else take(value, rows) for name, value in vars(self).items()}
        )

    def estimates(self, n_rows: int) -> Estimates:
        return Estimates(self.values[:n_rows], self.returns[:n_rows], self.log_probs[:n_rows].clone())

    def disagreement(self, n_latest: int) -> float:
        """How much worse the critic is on a typical new row than on all but the worst replayed ones."""
        if len(self) < 2 * n_latest:
            return 0.0
        errors = (self.returns - self.q_taken).abs()
        usual = errors[n_latest:].kthvalue(math.ceil(0.75 * (len(self) - n_latest))).values
        return (errors[:n_latest].median() / (usual + 0.02 * self.returns.std() + 1e-30)).item()


class Backup(NamedTuple):
    """The settings of Retrace(λ)."""

    gamma: float
    trace: float  # λ
    ratio_power: float = 1.0
    caution: float = 0.0  # V is lowered by this many of its draws' deviations, which favours states where a slip costs little


class QEstimate(NamedTuple):
    """Q^t at every action, in the unit that the step size applies to."""

    values: th.Tensor
    sampled_error: th.Tensor | float  # what makes it doubly robust, if that is wanted
    spread: float  # the typical size of an advantage


@th.no_grad()
def evaluate(
    policy: AMPOPolicy,
    transitions: Transitions,
    n_latest: int,
    state_weights: th.Tensor,
    backup: Backup,
    rng: np.random.Generator,
) -> Batch:
    """π^t on every state, and the Retrace(λ) estimate of Q^t at every taken action.

    The first ``n_latest`` rows came from this very policy, so their ``log_probs`` are filled in here.
    """
    n_rows, observations = len(transitions), (transitions.observations, transitions.final_observations)
    features = policy.over_all(policy.critic_features, *observations)
    shared = policy.scores_read_critic_features
    scores = in_chunks(policy.scores_from, features) if shared else policy.over_all(policy.scores, *observations)
    table = PolicyTable.of(policy, scores[:n_rows], transitions.legal, state_weights)
    log_probs = log_probability(table.probabilities, transitions.choices)
    transitions.log_probs[:n_latest] = log_probs[:n_latest].clamp(min=-1e4)  # a probability may round to 0 only here
    log_ratios = log_probs - transitions.log_probs

    probabilities = th.cat([table.probabilities, policy.project(scores[n_rows:])])
    values, q_taken, deviations = policy.critic.backup_values(features, probabilities, transitions.choices, rng)
    values = values - backup.caution * deviations
    returns = lambda_returns(
        transitions.rewards,
        backup.gamma * ~transitions.terminated,
        transitions.following(values[:n_rows], values[n_rows:]),
        q_taken,
        backup.trace * (backup.ratio_power * log_ratios.clamp(max=0)).exp().roll(-1) * transitions.continues,
    )
    return Batch(
        transitions.observations,
        transitions.choices,
        table,
        transitions.log_probs,
        log_ratios,
        values[:n_rows],
        q_taken,
        returns,
    )


def fit_critic(policy: AMPOPolicy, batch: Batch, fitter: Fitter, freeze_features: bool) -> float:
    """Regress Q(s, a) on the returns, and give the mean squared error in the reward's unit."""
    critic = policy.critic
    _track_returns(policy, batch.returns)
    fixed = freeze_features or policy.features_are_fixed
    inputs = policy.over_all(policy.critic_features, batch.observations) if fixed else batch.observations

    def loss(inputs: Any, actions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return F.mse_loss(critic.normalised_q(inputs if fixed else policy.critic_features(inputs), actions), targets)

    actions = critic.describe(batch.table.probabilities, batch.choices)
    targets = (batch.returns - critic.offset[0]) / critic.scale
    policy.set_training_mode(True)
    if fixed and can_backprop(critic):
        error = fitter.regress(critic, readout_error, *critic.inputs_and_readout(inputs, actions), targets)
    else:
        error = fitter.fit(loss, inputs, actions, targets)
    policy.set_training_mode(False)
    return error * critic.scale.item() ** 2


def _track_returns(policy: AMPOPolicy, returns: th.Tensor) -> None:
    """Move the critic's unit toward the mean and spread of the returns."""
    moments = th.stack([returns.double().mean(), returns.double().square().mean()])
    first = not policy.value_moments.any()  # no reward has been seen yet
    policy.value_moments.lerp_(moments, 1.0 if first else _MOMENTS_RATE)
    mean, mean_square = policy.value_moments.tolist()
    # A share of the mean stays in, so that the unit cannot shrink to nothing when all returns are equal.
    spread = math.sqrt(max(mean_square - 0.99 * mean**2, 0.0))
    if spread > 1e-30:
        offset = th.zeros_like(policy.critic.offset)
        offset[0] = mean
        policy.critic.rescale(spread, offset, preserve=not first)


def estimate_q(
    batch: Batch,
    values: th.Tensor,
    action_values: th.Tensor,
    *,
    clip: float | None,
    baseline: bool,
    normalize: bool,
    robustness: float,
) -> QEstimate:
    """The fitted critic's outputs as the Q of the score target. The options are ``AMPO``'s."""
    table = batch.table
    advantages = table.advantages(action_values)
    own_spread, spread = table.spread(advantages), table.advantage_spread(advantages, batch.returns - values)
    missed = robustness * missed_advantages(batch, advantages) if robustness else 0.0
    if clip is not None:
        advantages = advantages.clamp(-clip * own_spread, clip * own_spread)
    q_values = advantages if baseline else table.only_legal(advantages + values[:, None, None])
    if normalize and spread > 0:
        return QEstimate(q_values / spread, missed / spread, 1.0)
    return QEstimate(q_values, missed, spread)


def missed_advantages(batch: Batch, advantages: th.Tensor) -> th.Tensor:
    """A sample of the critic's error at every action. Added to ``advantages``, it makes them doubly robust."""
    table = batch.table
    taken = table.taken(batch.choices)
    errors = batch.returns - batch.values - (taken * advantages).sum((1, 2))
    weights = (batch.log_ratios.exp()[:, None, None] / table.probabilities.clamp(min=1e-30)).clamp(max=MAX_IMPORTANCE_WEIGHT)
    return table.advantages(taken * weights * errors[:, None, None])

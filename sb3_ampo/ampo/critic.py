"""The Q-critic: its Retrace targets, their normalisation, and its fit."""

import math
from dataclasses import dataclass

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch.nn import functional as F

from sb3_ampo.ampo.fitting import Fitter, in_chunks
from sb3_ampo.ampo.policies import ADVANTAGE_GAIN, AMPOPolicy
from sb3_ampo.common.buffers import Transitions
from sb3_ampo.common.observations import concatenate
from sb3_ampo.common.policies import log_probability
from sb3_ampo.common.returns import lambda_returns
from sb3_ampo.common.stepping import PolicyTable

_MOMENTS_RATE = 0.2
# A rare action's one sample would otherwise drown the rest of the regression in noise.
MAX_IMPORTANCE_WEIGHT = 10.0


@dataclass
class Batch:
    """An update's data, evaluated before any weight moves. The latest rollout's rows come first."""

    transitions: Transitions
    table: PolicyTable
    values: th.Tensor
    returns: th.Tensor


def evaluate(
    policy: AMPOPolicy, transitions: Transitions, n_latest: int, state_weights: th.Tensor, gamma: float, trace: float
) -> Batch:
    """π^t on every state, and the Retrace(λ) estimate of Q^t at every taken action.

    The first ``n_latest`` rows came from this very policy, so their ``log_probs`` are filled in here.
    """

    def networks(obs: PyTorchObs) -> tuple[th.Tensor, ...]:
        features = policy.critic_features(obs)
        scores = policy.scores_from(features) if policy.share_features_extractor else policy.scores(obs)
        return scores, *policy.critic_from(features)

    n_rows = len(transitions)
    scores, all_values, advantages = in_chunks(
        networks, concatenate([transitions.observations, transitions.final_observations])
    )
    values = all_values[:n_rows]
    table = PolicyTable.of(policy, scores[:n_rows], transitions.legal, state_weights)
    log_probs = log_probability(table.probabilities, transitions.choices)
    transitions.log_probs[:n_latest] = log_probs[:n_latest].clamp(min=-1e4)  # a probability may round to 0 only here
    ratios = (log_probs - transitions.log_probs).clamp(max=0).exp()
    q_taken = values + (centred_choices(table, transitions) * advantages[:n_rows]).sum((1, 2))
    returns = lambda_returns(
        transitions.rewards,
        gamma * ~transitions.terminated,
        transitions.following(values, all_values[n_rows:]),
        q_taken,
        trace * ratios.roll(-1) * transitions.continues,
    )
    return Batch(transitions, table, values, returns)


def centred_choices(table: PolicyTable, transitions: Transitions) -> th.Tensor:
    """The coefficients that make Q(s, a) − V(s) out of the critic's A."""
    return table.taken(transitions.choices) - table.probabilities


def missed_advantages(batch: Batch, advantages: th.Tensor) -> th.Tensor:
    """A sample of the critic's error at every action. Added to ``advantages``, it makes them doubly robust."""
    table, transitions = batch.table, batch.transitions
    taken = table.taken(transitions.choices)
    errors = batch.returns - batch.values - (taken * advantages).sum((1, 2))
    ratios = (log_probability(table.probabilities, transitions.choices) - transitions.log_probs).exp()
    weights = (ratios[:, None, None] / table.probabilities.clamp(min=1e-30)).clamp(max=MAX_IMPORTANCE_WEIGHT)
    return table.advantages(taken * weights * errors[:, None, None])


def fit_critic(policy: AMPOPolicy, batch: Batch, fitter: Fitter, freeze_features: bool) -> float:
    """Regress Q(s, a) on the returns, and give the mean squared error in the reward's unit."""
    _track_returns(policy, batch.returns)
    scale, offset = policy.critic.scale, policy.critic.offset[0]
    coefficients = F.pad(centred_choices(batch.table, batch.transitions).flatten(1) * ADVANTAGE_GAIN, (1, 0), value=1.0)

    def loss(obs: PyTorchObs, coefficients: th.Tensor, targets: th.Tensor) -> th.Tensor:
        features = policy.critic_features(obs)
        outputs = policy.critic(features.detach() if freeze_features else features)
        return F.mse_loss((outputs * coefficients).sum(1), targets)

    return fitter.fit(loss, batch.transitions.observations, coefficients, (batch.returns - offset) / scale) * scale.item() ** 2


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

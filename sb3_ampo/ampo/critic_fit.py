"""Fitting a critic to a batch's returns."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch as th

from sb3_ampo.ampo.critic import Critic
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.learning.backprop import readout_error
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.settings import Settings
from sb3_ampo.spaces.observations import spaced


class Columns(NamedTuple):
    """What a fit reads beside the states, in the critic's units."""

    actions: th.Tensor
    roots: th.Tensor  # of the rows' weights
    targets: th.Tensor  # the returns, times those


def fit_critic(policy: AMPOPolicy, batch: Batch, fitter: Fitter, hold_policy: bool, s: Settings) -> float:
    """Regress Q(s, a) on the returns, and give the mean squared error in the reward's unit.

    :param hold_policy: whether features that the scores read too must stay as they are
    """
    critic = policy.critic
    columns = prepare(critic, policy.value_moments, lambda rows: policy.critic_inputs(batch.features[rows]), batch, s)

    def loss(features: th.Tensor, actions: th.Tensor, roots: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return (roots * critic.normalised_q(policy.critic_inputs(features), actions) - targets).square().mean()

    fixed = policy.features_are_fixed or (hold_policy and policy.scores_follow_critic)
    with policy.in_training(), critic.dropping(s.dropout, fitter.rng):
        if fixed and policy.mlp_extractor is None:
            mean_loss = regress(critic, batch.features, columns, fitter)
        elif fixed:
            mean_loss = fitter.fit(loss, batch.features, *columns)
        else:
            mean_loss = fitter.fit(lambda obs, *rest: loss(policy.critic_features(obs), *rest), batch.observations, *columns)
    return mean_loss * critic.scale.item() ** 2


@th.no_grad()
def prepare(critic: Critic, moments: th.Tensor, inputs_of: Callable[[slice], th.Tensor], batch: Batch, s: Settings) -> Columns:
    """Move the critic's units and its level to those of the batch."""
    critic.track(moments, batch.returns, batch.damping)
    critic.follow(batch.old)
    actions, returns = critic.describe(batch.old, batch.choices), critic.normalised(batch.returns)
    # While all values rise or fall together, gradient steps that chase them would blur the far smaller advantages.
    if s.levelling and s.learning_rate > 0 and not critic.is_blank:
        rows = spaced(len(batch))
        errors, weights = returns[rows] - critic.normalised_q(inputs_of(rows), actions[rows]), batch.weights[rows]
        critic.head.bias[0] += s.levelling * (weights @ errors) / weights.sum()
    roots = batch.weights.sqrt()
    return Columns(actions, roots, roots * returns)


@th.no_grad()
def decay_weights(weights: Iterable[th.Tensor], decay: float, n_latest: int, s: Settings) -> None:
    """At once, by as much as AdamW's weight decay would over the coming fit. Frozen weights stay."""
    kept = math.exp(-decay * s.learning_rate * s.replay_ratio * n_latest / s.batch_size)
    for weight in weights if kept < 1 else ():
        if weight.requires_grad:
            weight.mul_(kept)


def regress(critic: Critic, inputs: th.Tensor, columns: Columns, fitter: Fitter) -> float:
    """The fit, where the inputs stay as they are."""
    inputs, readout = critic.inputs_and_readout(inputs, columns.actions)
    return fitter.regress(critic, readout_error, inputs, columns.roots[:, None] * readout, columns.targets)

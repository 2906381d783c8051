"""Behaviour cloning under any mirror map."""

from typing import Any

import numpy as np
import torch as th

from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.learning.table import PolicyTable
from sb3_ampo.spaces.observations import count, take

_BATCH_SIZE = 256
# A little of the uniform policy is cloned too, so that the critic gets to see the other actions.
_SMOOTHING = 0.02
# After cloning, the policy stands still for this many steps, and then its steps grow to full size over this many more.
_HOLD_STEPS, _RAMP_STEPS = 5_000, 30_000


def clone(
    policy: ProjectionPolicy, obs: Any, choices: th.Tensor, legal: th.Tensor | None, n_steps: int, rng: np.random.Generator
) -> None:
    """Minimise the map's Fenchel-Young loss, whose gradient in the scores is π less the demonstrated choice.

    Under ``entropy`` that is the cross-entropy. Unlike the likelihood, it still pulls on an action of probability 0.
    """
    weights, rate = policy.cloning_parameters()
    optimizer, frozen = th.optim.Adam(weights, rate), [weight for weight in weights if not weight.requires_grad]
    schedule = th.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_steps)
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        for _ in range(n_steps):
            rows = th.as_tensor(rng.integers(count(obs), size=_BATCH_SIZE), device=choices.device)
            scores = policy.scores(take(obs, rows))
            table = PolicyTable.of(policy, scores, None if legal is None else legal[rows], scores[:, 0, 0])
            errors = table.probabilities - table.taken(choices[rows]).lerp(table.uniform(), _SMOOTHING)
            optimizer.zero_grad()
            (scores * errors).sum((1, 2)).mean().backward()
            optimizer.step()
            schedule.step()
    finally:
        optimizer.zero_grad()
        for weight in frozen:
            weight.requires_grad_(False)


def trust_in_critic(steps_since_cloning: int) -> float:
    """The share of a full step that an update takes: a critic that has seen little would wreck the clone."""
    return min(max((steps_since_cloning - _HOLD_STEPS) / _RAMP_STEPS, 0.0), 1.0) ** 2

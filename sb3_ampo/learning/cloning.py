"""Behaviour cloning under any mirror map."""

from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.heads import policy_at
from sb3_ampo.spaces.observations import count, take

_BATCH_SIZE = 256
# After cloning, the policy stands still for this many steps, and then its steps grow to full size over this many more.
_HOLD_STEPS, _RAMP_STEPS = 5_000, 30_000


def clone(policy: Any, obs: Any, choices: th.Tensor, legal: th.Tensor | None, n_steps: int, rng: np.random.Generator) -> None:
    """Fit the policy to demonstrated choices, by the head's own loss."""
    weights, rate = policy.cloning_parameters()
    optimizer, frozen = th.optim.Adam(weights, rate), [weight for weight in weights if not weight.requires_grad]
    schedule = th.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_steps)
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        for _ in range(n_steps):
            rows = th.as_tensor(rng.integers(count(obs), size=_BATCH_SIZE), device=choices.device)
            scores = policy.scores(take(obs, rows))
            present = policy_at(policy, scores.detach(), None if legal is None else legal[rows])
            optimizer.zero_grad()
            (scores * present.cloning_gradient(choices[rows])).sum((1, 2)).mean().backward()
            optimizer.step()
            schedule.step()
    finally:
        optimizer.zero_grad()
        for weight in frozen:
            weight.requires_grad_(False)


def trust_in_critic(steps_since_cloning: int) -> float:
    """The share of a full step that an update takes: a critic that has seen little would wreck the clone."""
    return min(max((steps_since_cloning - _HOLD_STEPS) / _RAMP_STEPS, 0.0), 1.0) ** 2

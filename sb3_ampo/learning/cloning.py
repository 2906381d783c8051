"""Behaviour cloning under any mirror map."""

from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.heads import policy_at
from sb3_ampo.spaces.observations import count, take

CLONING_STEPS = 1500
_BATCH_SIZE = 256


def clone(policy: Any, obs: Any, choices: th.Tensor, legal: th.Tensor | None, n_steps: int, rng: np.random.Generator) -> None:
    """Fit the policy to demonstrated choices, by the head's own loss."""
    policy.update_statistics(obs)
    policy.trained_with_masks |= legal is not None
    if policy.layout.continuous:
        _span_actions(policy, obs, choices)
    weights, rate = policy.cloning_parameters()
    optimizer, frozen = th.optim.Adam(weights, rate), [weight for weight in weights if not weight.requires_grad]
    schedule = th.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_steps)
    try:
        policy.set_training_mode(True)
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
        policy.set_training_mode(False)
        optimizer.zero_grad()
        for weight in frozen:
            weight.requires_grad_(False)


def _span_actions(policy: Any, obs: Any, choices: th.Tensor) -> None:
    """Give a Gaussian head the extent of the demonstrated actions, which may be many units."""
    head = policy_at(policy, policy.over_all(policy.scores, obs))
    policy.score_net.rescale(head.network_scale(th.stack([choices, th.zeros_like(choices)], -1)), policy.score_net.offset)

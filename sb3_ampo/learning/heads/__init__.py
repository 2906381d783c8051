"""Heads: what scores mean as a policy, and what a mirror step does to them."""

from typing import Any

import torch as th

from sb3_ampo.learning.heads.base import Head, QEstimate
from sb3_ampo.learning.heads.gaussian import GaussianHead
from sb3_ampo.learning.heads.table import TableHead

__all__ = ["GaussianHead", "Head", "QEstimate", "TableHead", "policy_at"]


def policy_at(policy: Any, scores: th.Tensor, legal: th.Tensor | None = None, state_weights: th.Tensor | None = None) -> Any:
    """The head of ``policy``, on the states that have these scores. By default all states weigh the same."""
    weights = scores.new_full((len(scores),), 1 / len(scores)) if state_weights is None else state_weights
    if policy.layout.continuous:
        return GaussianHead(scores, weights, policy.layout, None, policy.score_net.scale[::2].clone())
    return TableHead.of(scores, weights, policy.layout, policy.mirror_map, policy.legal_or_padding(legal))

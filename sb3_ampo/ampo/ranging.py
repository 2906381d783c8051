"""Finding out whether wide bounds on a Box action are real, or only placeholders."""

from typing import Any

import torch as th
from torch import nn

_WIDEST = 1e4  # a half range beyond this is taken for no bound at all
_TOLERANCE = 3.0  # times the first rollout's mean size and deviation, by which the mean reward may fall


class Ranging(nn.Module):
    """A Gaussian policy starts narrow, and is zoomed out after each of its first rollouts until it fills the bounds.

    If the rewards collapse on the way, the bounds were placeholders, and it goes back two zooms for good. Nothing is
    learned meanwhile, so that the networks and their inputs' statistics begin at the right scale.
    """

    least_reward: th.Tensor
    state: th.Tensor  # 0 before the first rollout, 1 during the search, and 2 after it

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("least_reward", th.zeros((), dtype=th.float64))
        self.register_buffer("state", th.zeros(()))

    def is_searching(self, policy: Any, zoom: float) -> bool:
        """A policy that has learned anything, by whatever means, is left as it is."""
        if self.state >= 2 or zoom <= 1 or not policy.layout.continuous or not policy.score_net.is_blank:
            return False
        half_range = (policy.layout.high - policy.layout.low) / 2
        return bool(((half_range > 1.001) & (half_range <= _WIDEST)).any())

    @th.no_grad()
    def review(self, policy: Any, rewards: th.Tensor, zoom: float) -> None:
        """:param rewards: of a rollout under the policy's present extent"""
        if not self.is_searching(policy, zoom):
            return
        mean, extent = rewards.double().mean().item(), policy.score_net.scale[::2]
        if self.state < 1:
            size = abs(mean) + rewards.double().std(correction=0).item()
            self.least_reward.fill_(mean - _TOLERANCE * size)
            self.state.fill_(1)
        half_range = (policy.layout.high - policy.layout.low) / 2
        # Rewards that were all zero give no measure of a collapse.
        if self.least_reward < 0 and mean < self.least_reward.item():
            wanted = (extent / zoom**2).clamp(min=1)
            self.state.fill_(2)
        else:
            wanted = th.where(half_range <= _WIDEST, (extent * zoom).minimum(half_range).maximum(extent), extent)
        if th.equal(wanted, extent):
            self.state.fill_(2)
        factor = wanted / extent
        policy.score_net.offset[1::2] += factor.log()
        policy.score_net.offset[::2] = (
            th.zeros_like(wanted).clamp(policy.layout.low + wanted, policy.layout.high - wanted).where(half_range > 0, 0)
        )
        extent *= factor

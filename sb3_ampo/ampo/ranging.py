"""Finding out whether wide bounds on a Box action are real, or only placeholders."""

import math
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ampo.ampo.responses import Clipping, Responses
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.box import middle

_WIDEST = 5e5  # a half range beyond this is taken for no bound at all
_TOLERANCE = 3.0  # times the mean size and the deviation of a rollout's rewards, by which later ones may fall or rise
_HIGH_QUANTILE = 0.9


class Ranging(nn.Module):
    """A Gaussian policy starts narrow, and is zoomed out after each of its first rollouts until it fills the bounds.

    They were placeholders if the rewards collapse on the way, or if the env is seen to clip the actions. Entries without
    bounds go only two zooms past the extent at which the env first answers them, to look for a clip, and else return to it.

    Nothing is learned from these rollouts, then or later: their actions are of another size, and the networks and
    their statistics are to begin at the right one.
    """

    least_reward: th.Tensor  # by the first rollout
    retreat: th.Tensor  # the extent of two zooms before the first collapse, or 0 before that
    answered: th.Tensor  # the extent at which the env first answered the entries without bounds, or 0
    heeded: th.Tensor  # the largest half range within which the env has heeded the size of the actions, or 0
    most_reward: th.Tensor  # by the rollout that showed that
    state: th.Tensor  # 0 before the first rollout, 1 during the search, and 2 after it
    has_claimed = False  # the latest rollout

    def __init__(self) -> None:
        super().__init__()
        for name in ("least_reward", "retreat", "answered", "heeded", "most_reward", "state"):
            self.register_buffer(name, th.zeros((), dtype=th.float64))

    def is_searching(self, policy: Any, zoom: float) -> bool:
        """A policy that has learned anything, by whatever means, is left as it is."""
        if self.state >= 2 or zoom <= 1 or not policy.layout.continuous or not policy.score_net.is_blank:
            return False
        return bool(policy.layout.is_wide.any())

    @th.no_grad()
    def claims(self, policy: Any, rollout: Transitions, zoom: float) -> bool:
        """Whether this rollout was part of the search. If so, the policy gets the extent for the next one."""
        self.has_claimed = self.is_searching(policy, zoom)
        if self.has_claimed:
            network, (wanted, is_final) = policy.score_net, self._next_extent(Responses(policy, rollout), zoom)
            self.state.fill_(2 if is_final else 1)
            network.offset[1::2] += (wanted / network.scale[::2]).log()
            network.offset[::2], network.scale[::2] = middle(policy.layout.low, policy.layout.high, wanted), wanted
        return self.has_claimed

    def _next_extent(self, responses: Responses, zoom: float) -> tuple[th.Tensor, bool]:
        """Also whether the search ends with it."""
        layout, extent, clipping = responses.layout, responses.extent, responses.clipping()
        unbounded = layout.half_range > _WIDEST
        self._note(responses, clipping, unbounded, zoom)
        furthest = layout.half_range.masked_fill(unbounded, min(self.answered.item() * zoom**2 or math.inf, _WIDEST))
        wider = (extent * zoom).minimum(furthest).maximum(extent)
        is_last = th.equal(wider, extent)
        # Only the widest rollout can tell: an env may read small actions by their sign alone, and still heed large ones.
        if is_last and self._is_clipped(responses, clipping):
            layout.confine(self.heeded.item())
            return extent.clamp(max=layout.limit).where(layout.is_wide, extent), True
        collapsed = self._has_collapsed(responses, clipping, is_last)
        if not (is_last or collapsed):
            return wider, False
        extent = extent.masked_fill(unbounded, self.answered.item() or 1)
        return extent.clamp(max=self.retreat.item() if collapsed else math.inf), True

    def _note(self, responses: Responses, clipping: Clipping, unbounded: th.Tensor, zoom: float) -> None:
        """Keep what later rollouts are judged by."""
        mean, extent = responses.rewards.mean(), responses.extent
        margin = _TOLERANCE * (abs(mean) + responses.rewards.std())
        if self.state < 1:
            self.least_reward.fill_(mean - margin)
        if not self.retreat and self._has_fallen(responses):
            self.retreat.copy_((extent.max() / zoom**2).clamp(min=1))
        if not self.answered and unbounded.any() and not responses.are_absent(unbounded):
            self.answered.copy_(extent[unbounded].max())
        if clipping.limit > self.heeded:
            self.heeded.fill_(clipping.limit)
            self.most_reward.fill_(mean + margin)

    def _is_clipped(self, responses: Responses, clipping: Clipping) -> bool:
        """Larger actions must not pay more either, as a stake does of which the observation shows only the sign."""
        pays_more = np.quantile(responses.rewards, _HIGH_QUANTILE) > self.most_reward.item()
        return clipping.is_tight and bool(self.heeded) and not pays_more and responses.show_each_entry(self.heeded.item())

    def _has_fallen(self, responses: Responses) -> bool:
        """Rewards that were all zero give no measure of a fall."""
        return responses.rewards.mean() < self.least_reward.item() < 0

    def _has_collapsed(self, responses: Responses, clipping: Clipping, is_last: bool) -> bool:
        """A cost of the actions themselves grows under real bounds too. It counts only at the end, if size does nothing."""
        if not self._has_fallen(responses):
            return False
        if is_last and not clipping.is_none:
            return True
        limits = {clipping.limit or math.inf, math.inf}
        return not clipping.is_tight and max(map(responses.reward_of_states, limits)) < self.least_reward.item()

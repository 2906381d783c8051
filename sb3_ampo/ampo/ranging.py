"""Finding out whether wide bounds on a Box action are real, or only placeholders."""

from typing import Any

import numpy as np
import torch as th
from scipy.special import fdtrc
from torch import nn

from sb3_ampo.learning.memory import in_sequence
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.box import middle

_WIDEST = 1e4  # a half range beyond this is taken for no bound at all
_TOLERANCE = 3.0  # times the first rollout's mean size and deviation, by which the mean reward may fall
_LUCK = 0.7  # deviations of its own by which a later rollout's mean may fall further, since livelier states pay less evenly
_SMALL, _SIGNIFICANCE = 0.1, 1e-3  # in extents, and a p-value


class Ranging(nn.Module):
    """A Gaussian policy starts narrow, and is zoomed out after each of its first rollouts until it fills the bounds.

    If the rewards collapse on the way, the bounds were placeholders, and it goes back two zooms for good. A cost of the
    actions themselves proves nothing, since it grows under real bounds too. It counts only at the end, if the env answers
    large actions as it does small ones. Nothing is learned from these rollouts, then or later: their actions are of
    another size, and the networks and their statistics are to begin at the right one.
    """

    least_reward: th.Tensor
    retreat: th.Tensor  # the extent of two zooms before the first collapse, or 0 before that
    state: th.Tensor  # 0 before the first rollout, 1 during the search, and 2 after it
    has_claimed = False  # the latest rollout

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("least_reward", th.zeros((), dtype=th.float64))
        self.register_buffer("retreat", th.zeros(()))
        self.register_buffer("state", th.zeros(()))

    def is_searching(self, policy: Any, zoom: float) -> bool:
        """A policy that has learned anything, by whatever means, is left as it is."""
        if self.state >= 2 or zoom <= 1 or not policy.layout.continuous or not policy.score_net.is_blank:
            return False
        half_range = (policy.layout.high - policy.layout.low) / 2
        return bool(((half_range > 1.001) & (half_range <= _WIDEST)).any())

    @th.no_grad()
    def claims(self, policy: Any, rollout: Transitions, zoom: float) -> bool:
        """Whether this rollout was part of the search. If so, the policy gets the extent for the next one."""
        self.has_claimed = self.is_searching(policy, zoom)
        if self.has_claimed:
            network, wanted = policy.score_net, self._next_extent(policy, rollout, zoom)
            self.state.fill_(1 if (wanted > network.scale[::2]).any() else 2)
            network.offset[1::2] += (wanted / network.scale[::2]).log()
            network.offset[::2], network.scale[::2] = middle(policy.layout.low, policy.layout.high, wanted), wanted
        return self.has_claimed

    def _next_extent(self, policy: Any, rollout: Transitions, zoom: float) -> th.Tensor:
        layout, extent, rewards = policy.layout, policy.score_net.scale[::2], _array(rollout.rewards)
        if self.state < 1:
            self.least_reward.fill_(rewards.mean() - _TOLERANCE * (abs(rewards.mean()) + rewards.std()))
        half_range, least = (layout.high - layout.low) / 2, self.least_reward.item()
        wider = th.where(half_range <= _WIDEST, (extent * zoom).minimum(half_range).maximum(extent), extent)
        if not rewards.mean() < least < 0:  # rewards that were all zero give no measure of a collapse
            return wider
        if not self.retreat:
            self.retreat.copy_((extent.max() / zoom**2).clamp(min=1))
        may_be_real = _reward_of_states(rewards, _array(layout.entries(layout.to_env(rollout.choices)))) >= least
        if may_be_real and th.equal(wider, extent):
            features, rows = policy.over_all(policy.critic_features, in_sequence(rollout).observations), rollout.continues
            actions, moves = rollout.choices.clamp(layout.low, layout.high) / extent, features.roll(-1, 0) - features
            may_be_real = _size_matters(_array(actions[rows]), (extent > 1).cpu().numpy(), _array(moves[rows]))
        return wider if may_be_real else extent.minimum(self.retreat)


def _reward_of_states(rewards: np.ndarray, actions: np.ndarray) -> float:
    """The mean reward without a quadratic cost of the actions, given the benefit of the doubt."""
    intercept, errors = _regress(rewards, actions**2)
    return intercept + _LUCK * errors.std()


def _size_matters(actions: np.ndarray, widened: np.ndarray, moves: np.ndarray) -> bool:
    """Whether the ``widened`` entries explain more of some feature's moves than they do once clipped: an F-test."""
    tested, moves = actions[:, widened], moves[:, (moves != moves[:1]).any(0)]
    clipped = np.hstack([actions[:, ~widened], np.sign(tested), tested.clip(-_SMALL, _SMALL)])
    n_tested = tested.shape[1]
    freedom = len(actions) - clipped.shape[1] - n_tested - 1
    if not (freedom > 0 and n_tested and moves.size):
        return False
    without, within = ((_regress(moves, terms)[1] ** 2).sum(0) for terms in (clipped, np.hstack([clipped, tested])))
    ratios = (without - within) / n_tested / ((within + 1e-9 * (moves**2).sum(0)) / freedom)  # rounding is no evidence
    return fdtrc(n_tested, freedom, max(ratios.max(), 0)) * len(ratios) < _SIGNIFICANCE


def _regress(targets: np.ndarray, terms: np.ndarray) -> tuple[Any, np.ndarray]:
    """The intercept and the errors of least squares."""
    terms = np.column_stack([np.ones(len(terms)), terms])
    weights = np.linalg.lstsq(terms, targets, rcond=None)[0]
    return weights[0], targets - terms @ weights


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()

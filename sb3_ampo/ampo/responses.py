"""What one rollout of random Box actions shows of the env's response to them."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from scipy.special import fdtrc

from sb3_ampo.learning.memory import in_sequence
from sb3_ampo.learning.transitions import Transitions

_LUCK = 0.7  # deviations of its own by which a later rollout's mean may fall further, since livelier states pay less evenly
_LIMITS = 2 ** np.linspace(-2, 1, 13)  # in extents: the clips that are tried. Next to no action reaches the last
_EVIDENCE = 10.0  # the logarithm of a ratio of likelihoods that chance does not reach
_LEAD = 4.0  # an env that clips some of its answers, and not others, has use for large actions
_SIGNIFICANCE = 1e-3
_LEAST_ROWS = 100  # fewer cannot show that actions do nothing


class Clipping(NamedTuple):
    """What the moves show of the wide entries."""

    limit: float = 0.0  # the half range up to which the env heeds their size, or 0 if that does not show
    is_none: bool = False  # large actions clearly do more than small ones
    is_tight: bool = False  # they clearly do not


class Responses:
    """A move is the change of a feature over a step that continues."""

    def __init__(self, policy: Any, rollout: Transitions) -> None:
        self.layout, self.extent, self.choices = policy.layout, policy.score_net.scale[::2].clone(), rollout.choices
        self.rewards, self.continues = _array(rollout.rewards), rollout.continues.cpu().numpy()
        features = _array(policy.over_all(policy.critic_features, in_sequence(rollout).observations))
        self.moves = _varying((np.roll(features, -1, 0) - features)[self.continues])
        # The features take out much of the moves' noise, as far as there are rows to spare for them.
        self.states = features[self.continues, : len(self.moves) // 4]

    def reward_of_states(self, limit: float) -> float:
        """The mean reward without a quadratic cost of the actions, clipped to this limit, given the benefit of the doubt."""
        actions = self.layout.to_env(self.choices.clamp(*self.layout.bounds_within(limit)))
        intercept, errors = _regress(self.rewards, _array(self.layout.entries(actions)) ** 2)
        return intercept + _LUCK * errors.std()

    def clipping(self) -> Clipping:
        """Each move is fitted to the actions as each limit would clip them."""
        limits = _LIMITS * self.extent.max().item()
        evidence = self._evidence([self._actions(limit) for limit in limits])
        for_none, for_tight = evidence[-1].max(initial=0), -evidence[-1].min(initial=0)
        heeded = limits[evidence.argmax(0)][evidence.max(0) > _EVIDENCE].max(initial=0)
        return Clipping(heeded, for_none > for_tight + _EVIDENCE, for_tight > _LEAD * for_none + _EVIDENCE)

    def show_each_entry(self, limit: float) -> bool:
        """Whether every wide entry bears on some move. The moves say nothing of one that only the reward reads."""
        actions, entries = self._actions(limit), self.layout.is_wide.nonzero().ravel().tolist()
        evidence = self._evidence([actions, *(np.delete(actions, entry, 1) for entry in entries)])
        return bool((evidence[1:] < -_EVIDENCE).any(1).all())

    def are_absent(self, entries: th.Tensor) -> bool:
        """Whether these entries stand out in no move, nor in the rewards, nor in their size, as a stake would."""
        actions = self._actions()[:, entries.cpu().numpy()]
        pay = _varying(np.column_stack([self.rewards, abs(self.rewards - self.rewards.mean())]))
        answered = _explain(actions[self.continues], self.moves) or _explain(np.hstack([actions, actions**2]), pay)
        return len(actions) >= _LEAST_ROWS and not answered

    def _evidence(self, forms: list[np.ndarray]) -> np.ndarray:
        """(forms, moves): the log-likelihood of each move under each form of the actions, less that under the first."""
        freedom = len(self.states) - self.states.shape[1] - len(self.extent) - 1
        if not (freedom > 0 and self.moves.size):
            return np.zeros((len(forms), 0))
        misfits = np.stack([_misfit(self.moves, self.states, form[self.continues]) for form in forms])
        return freedom / 2 * np.log(misfits[0] / misfits)

    def _actions(self, limit: float = np.inf) -> np.ndarray:
        """In extents."""
        return _array(self.choices.clamp(*self.layout.bounds_within(limit)) / self.extent)


def _explain(terms: np.ndarray, targets: np.ndarray) -> bool:
    """Whether they explain some column of the targets better than its mean does: an F-test."""
    n_terms, freedom = terms.shape[1], len(terms) - terms.shape[1] - 1
    if not (freedom > 0 and targets.size):
        return False
    ratios = (_misfit(targets) / _misfit(targets, terms) - 1) * freedom / n_terms
    return fdtrc(n_terms, freedom, max(ratios.max(), 0)) * len(ratios) < _SIGNIFICANCE


def _misfit(targets: np.ndarray, *terms: np.ndarray) -> np.ndarray:
    """Each column's sum of squared errors, with a floor, since rounding is no evidence."""
    return (_regress(targets, *terms)[1] ** 2).sum(0) + 1e-9 * (targets**2).sum(0)


def _regress(targets: np.ndarray, *terms: np.ndarray) -> tuple[Any, np.ndarray]:
    """The intercept and the errors of least squares."""
    design = np.column_stack([np.ones(len(targets)), *terms])
    weights = np.linalg.lstsq(design, targets, rcond=None)[0]
    return weights[0], targets - design @ weights


def _varying(columns: np.ndarray) -> np.ndarray:
    return columns[:, (columns != columns[:1]).any(0)]


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()

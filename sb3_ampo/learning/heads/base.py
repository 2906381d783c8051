"""What an update asks of a policy on a batch of states."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch as th

from sb3_ampo.learning.settings import Settings

# A rare action's one sample would otherwise drown the rest of the regression in noise.
MAX_IMPORTANCE_WEIGHT = 10.0
Same = TypeVar("Same", bound="Head")


class QEstimate(NamedTuple):
    """Q^t in the shape of the scores, and in the unit that the step size applies to."""

    values: th.Tensor
    sampled_error: th.Tensor | float  # what makes it doubly robust, if that is wanted
    spread: float  # the typical size of an advantage
    unit: float = 1.0  # in rewards
    least_decay: float = 0.0  # of the scores, for the noise of the sampled error


@dataclass
class Head(ABC):
    """π on a batch of states. Q has the shape of the scores: an action's advantage is the sum of Q times its ``contrast``."""

    scores: th.Tensor
    state_weights: th.Tensor  # (rows,), summing to 1
    layout: Any
    legal: th.Tensor | None

    def rows(self: Same, rows: th.Tensor | slice) -> Same:
        tables = {name: value[rows] for name, value in vars(self).items() if isinstance(value, th.Tensor) and value.ndim == 3}
        weights = self.state_weights[rows]
        return replace(self, state_weights=weights / weights.sum(), **tables)

    def mean(self, per_state: th.Tensor) -> float:
        """The weighted mean over states, of the sum over any other axes."""
        return (self.state_weights.double() @ per_state.double().reshape(len(per_state), -1)).sum().item()

    def advantage_spread(self, q_values: th.Tensor, sampled_advantages: th.Tensor) -> float:
        """The unit of normalised advantages: the geometric mean of the critic's spread and that of the returns about V.

        The first alone would make a full step out of a critic that has learned nothing but noise. The second alone
        would make no step while the critic's advantages are still small.
        """
        return math.sqrt(self.spread(self.advantages(q_values)) * math.sqrt(self.mean(sampled_advantages.double() ** 2)))

    def share_with_a_choice(self) -> float:
        """Of the states, by weight: those where some component has more than one legal choice."""
        return 1.0

    @abstractmethod
    def log_prob(self, choices: th.Tensor) -> th.Tensor: ...

    @abstractmethod
    def contrast(self, choices: th.Tensor) -> th.Tensor:
        """What the choices are, less what the policy expects."""

    @abstractmethod
    def advantages(self, q_values: th.Tensor, values: th.Tensor | None = None) -> th.Tensor:
        """Q less its mean under the policy, or with ``values`` as that mean."""

    @abstractmethod
    def spread(self, advantages: th.Tensor) -> float:
        """Their root mean square."""

    @abstractmethod
    def sampled_q(self, choices: th.Tensor, errors: th.Tensor, ratios: th.Tensor) -> th.Tensor:
        """Advantages whose mean over the choices is that of a function with these ``errors`` as its values at them.

        :param ratios: of this policy to the one that made the choices
        """

    @abstractmethod
    def step_for(self, q_values: th.Tensor, divergence: float) -> float:
        """The η that moves the policy by this divergence, to second order."""

    @abstractmethod
    def score_unit(self) -> float:
        """The change of score that a typical step is measured in."""

    @abstractmethod
    def target(self, q: QEstimate, step_size: float, s: Settings) -> tuple[th.Tensor, float]:
        """The scores of the mirror step, ∇h(π^t) + ηQ^t, with the entropy held. Also the decay that holding it took."""

    @abstractmethod
    def network_scale(self, targets: th.Tensor) -> th.Tensor | float:
        """The unit in which the score network is to learn these targets."""

    @abstractmethod
    def regression_weights(self, choices: th.Tensor, s: Settings) -> th.Tensor:
        """v_t(a | s), for squared errors in the score network's unit."""

    @abstractmethod
    def surrogate(self, scores: th.Tensor, targets: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        """For each row, a loss with the gradient of D_h(π_θ, π^t) − η⟨Q, π_θ⟩."""

    @abstractmethod
    def cloning_gradient(self, choices: th.Tensor) -> th.Tensor:
        """In the scores, of a loss that is least where the policy is that of the demonstrated choices."""

    @abstractmethod
    def movement(self, new_scores: th.Tensor) -> dict[str, float]:
        """The ``divergence`` to the policy of these scores, its ``entropy``, and whatever else is worth logging."""

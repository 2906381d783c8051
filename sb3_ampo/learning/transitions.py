"""Experience as updates read it: flat rows, in stretches that each know what followed them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch as th

from sb3_ampo.arrays import namespace
from sb3_ampo.spaces.observations import concatenate, map_leaves, take

LEAST_LOG_PROB = -1e4  # the probability of an action that was taken may round to 0


class Estimates(NamedTuple):
    """What the critic and the policy say of each row."""

    values: th.Tensor
    returns: th.Tensor
    log_probs: th.Tensor


@dataclass
class Transitions:
    """Stretches of experience laid end to end, one row for each step."""

    observations: Any
    choices: th.Tensor  # (rows, n_components)
    legal: th.Tensor | None  # (rows, n_components, width)
    rewards: th.Tensor
    terminated: th.Tensor
    continues: th.Tensor  # whether the next row is the next step of the same episode
    episode_steps: th.Tensor  # steps since the episode began
    log_probs: th.Tensor  # under the policy that acted
    # The next observation of each row that neither continues nor terminated: at a time limit or a stretch's end.
    final_observations: Any
    weights: Any = None  # in the critic's fit; 1 unless replay drew the row more often than its due
    notes: dict[str, Any] | None = None  # more columns, for relabelling with other goals

    def __post_init__(self) -> None:
        if self.weights is None:
            self.weights = namespace(self.rewards).ones_like(self.rewards)

    def __len__(self) -> int:
        return self.rewards.shape[0]

    @property
    def cut_short(self) -> th.Tensor:
        return ~self.continues & ~self.terminated

    def following(self, values: th.Tensor, final_values: th.Tensor) -> th.Tensor:
        """Each row's next-state value, from the values of ``observations`` and of ``final_observations``."""
        next_values = values.roll(-1) * self.continues
        next_values[self.cut_short] = final_values
        return next_values

    def followed_by(self, observations: Any) -> "Transitions":
        """With ``final_observations`` taken from the next observation of every row."""
        return replace(self, final_observations=take(observations, self.cut_short.nonzero()[:, 0]))

    def select(self, kept: th.Tensor, following: Any) -> "Transitions":
        """The rows that are ``kept``. ``following`` is the next observation of every row."""
        rows = kept.nonzero()[:, 0]
        cut = replace(self, continues=self.continues & kept.roll(-1), final_observations=following)
        selected = cut.map(lambda column: take(column, rows))
        return selected.followed_by(selected.final_observations)

    def state_weights(self, weighting: str, gamma: float) -> th.Tensor:
        """The weight of each row's state, summing to 1."""
        if weighting == "visits":
            return th.full_like(self.rewards, 1 / len(self))
        # γ^t would underflow deep inside a long episode, and leave some choice of rows with no weight at all.
        weights = (gamma ** (self.episode_steps - self.episode_steps.min()).float()).clamp(min=1e-20)
        return weights / weights.sum()

    def map(self, function: Callable[[Any], Any]) -> "Transitions":
        """With ``function`` applied to every array."""
        columns = {name: column for name, column in vars(self).items() if column is not None}
        return replace(self, **{name: map_leaves(function, column) for name, column in columns.items()})

    @staticmethod
    def join(parts: Sequence["Transitions"], every_choice: th.Tensor | None = None) -> "Transitions":
        """:param every_choice: the mask for parts that have none, where others do"""
        if every_choice is not None and any(part.legal is not None for part in parts):
            parts = [replace(p, legal=every_choice.expand(len(p), -1, -1)) if p.legal is None else p for p in parts]
        columns = [[getattr(part, column.name) for part in parts] for column in fields(Transitions)]
        joined: list[Any] = [None if any(part is None for part in column) else concatenate(column) for column in columns]
        return Transitions(*joined)

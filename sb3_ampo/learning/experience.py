"""The rows of an update: the latest rollout, recent steps, logs, and copies of both under hindsight goals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.goals import Hindsight
from sb3_ampo.learning.normalization import Normalization
from sb3_ampo.learning.replay import Replay, Ring
from sb3_ampo.learning.settings import Settings
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.observations import concatenate, take


@dataclass
class Experience:
    """It has no state, and is made anew for each update."""

    replay: Replay
    normalization: Normalization | None  # needed for logs and goals, whose steps are kept as the env gave them
    hindsight: Hindsight | None
    every_choice: th.Tensor  # the mask of steps that came without one
    s: Settings
    rng: np.random.Generator

    def draw(self, latest: Transitions, n_rows: int) -> Transitions:
        """``latest``, followed by about ``n_rows`` other steps."""
        n_recent, n_logged = self._n_recent(latest), self.replay.logs.size()
        # Logs are drawn in proportion to their number, but however many they are, half is left to the agent's own steps.
        wanted = round(n_rows * max(n_recent / (n_recent + n_logged), 0.5)) if n_recent else 0
        if n_logged:
            wanted = min(wanted, n_recent * (1 + self.s.n_sampled_goal))
        recent = self._sample(self.replay, wanted, self.s.recency)
        parts = [latest, *recent, *self._sample(self.replay.logs, n_rows - wanted, 0.0)]
        return Transitions.join(parts, self.every_choice) if len(parts) > 1 else latest

    def draw_logs(self, n_rows: int) -> Transitions:
        return Transitions.join(self._sample(self.replay.logs, n_rows, 0.0))

    def likely_observations(self, latest: Transitions, rows: th.Tensor) -> Any:
        """What to scale the networks' inputs by: these rows. Hindsight goals may lie far from all that the env sets."""
        own = take(latest.observations, rows)
        if self.hindsight is None or not self._n_recent(latest):
            return own
        return concatenate([own, *(part.observations for part in self._sample(self.replay, len(latest), 0))])

    def _n_recent(self, latest: Transitions) -> int:
        fits = self.replay.holds(masks=latest.legal is not None, notes=self.hindsight is not None)
        return min(int(self.replay.horizon), self.replay.n_steps) if fits else 0

    def _sample(self, ring: Ring, n_rows: int, recency: float) -> list[Transitions]:
        if n_rows <= 0 or not ring.n_steps:
            return []
        n_copies = self.s.n_sampled_goal if ring.has_notes and self.hindsight else 0
        parts = [ring.sample(max(n_rows // (1 + n_copies), 1), self.rng, recency) for _ in range(1 + n_copies)]
        if self.hindsight and n_copies and len(copies := Transitions.join(parts[1:])):
            parts[1:] = [self.hindsight.relabel(copies, ring, round(self.s.goal_run) or 1, self.rng)]
        is_raw = ring is self.replay.logs or ring.has_notes
        return [self.normalization.steps(part) for part in parts] if self.normalization and is_raw else parts

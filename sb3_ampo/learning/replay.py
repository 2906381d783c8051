"""Recent experience, kept for the critic and for the states of the regression."""

from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.transitions import Transitions


class Replay:
    """Stretches of experience, oldest first. The list is replaced and never edited, so a shallow copy is a snapshot."""

    def __init__(self, stretches: list[Transitions] | None = None) -> None:
        self.stretches = stretches or []

    def size(self) -> int:
        return sum(map(len, self.stretches))

    def reset(self) -> None:
        self.stretches = []

    def draw(self, latest: Transitions, n_rows: int, rng: np.random.Generator) -> Transitions:
        """``latest``, followed by earlier stretches drawn without replacement, up to ``n_rows`` in all."""
        if self.stretches and (self.stretches[-1].legal is None) != (latest.legal is None):
            self.reset()  # masking was switched on or off
        drawn, room = [latest], n_rows - len(latest)
        for index in rng.permutation(len(self.stretches)):
            room -= len(self.stretches[index])
            if room < 0:
                break
            drawn.append(self.stretches[index])
        return Transitions.join(drawn)

    def add(self, rollout: Transitions, capacity: int, stretch_length: int | None = None) -> None:
        """Keep a rollout, whole or in stretches of about that length, and the newest others that fit in ``capacity`` steps."""
        n_pieces = max(len(rollout) // (stretch_length or len(rollout)), 1)
        ends = [index * len(rollout) // n_pieces for index in range(n_pieces + 1)]
        stretches = self.stretches + ([rollout] if n_pieces == 1 else list(map(rollout.piece, ends[:-1], ends[1:])))
        n_kept = int((np.cumsum([len(stretch) for stretch in reversed(stretches)]) <= capacity).sum())
        self.stretches = stretches[len(stretches) - n_kept :]

    def to_arrays(self) -> list[dict[str, Any]]:
        """As plain NumPy data, which loads on any device."""
        return [vars(stretch.map(lambda column: column.cpu().numpy())) for stretch in self.stretches]

    @classmethod
    def from_arrays(cls, stretches: list[dict[str, Any]], device: th.device) -> "Replay":
        return cls([Transitions(**columns).map(lambda column: th.as_tensor(column, device=device)) for columns in stretches])

"""Recent rollouts, kept for the critic and for the states of the regression."""

from collections import deque

import numpy as np

from sb3_ampo.common.buffers import Transitions


class RecentRollouts:
    def __init__(self, capacity: int) -> None:
        self.rollouts: deque[Transitions] = deque(maxlen=capacity)

    def add_and_draw(self, latest: Transitions, n_rollouts: int) -> Transitions:
        """``latest``, followed by up to ``n_rollouts - 1`` earlier ones drawn without replacement."""
        if self.rollouts and (self.rollouts[-1].legal is None) != (latest.legal is None):
            self.rollouts.clear()  # masking was switched on or off
        drawn = [self.rollouts[index] for index in np.random.permutation(len(self.rollouts))[: n_rollouts - 1]]
        self.rollouts.append(latest)
        return Transitions.join([latest, *drawn]) if drawn else latest

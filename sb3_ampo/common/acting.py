"""Choosing actions during a rollout: the scores, the projection and nothing else."""

from typing import Any

import numpy as np
import torch as th

from sb3_ampo.common.actions import sample_choices
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.mirror_maps import Entropy


class Actor:
    """Samples from a policy for one rollout, in NumPy, with the random numbers drawn in advance."""

    def __init__(self, policy: ProjectionPolicy, n_steps: int, n_envs: int, uniform_first_action: bool = False) -> None:
        self.uniform_first_action = uniform_first_action
        layout = policy.layout
        self.score = policy.scorer()
        self.mirror_map = policy.mirror_map
        self.padding = layout.real.cpu().numpy() if layout.padded else None
        self.shape = (n_envs, layout.n_components)
        # The largest of scores plus Gumbel noise is a draw from the softmax, with no projection to compute.
        self.gumbel = type(self.mirror_map) is Entropy and layout.width <= 64
        if self.gumbel:
            self.noise = np.random.gumbel(size=(n_steps, *self.shape, layout.width))
        else:
            self.noise = np.random.random((n_steps, *self.shape, 1))

    def choose(self, step: int, observations: Any, legal: np.ndarray | None, episode_starts: Any) -> np.ndarray:
        """Choice indices, (n_envs, n_components)."""
        scores = self.score(observations)
        if self.uniform_first_action:
            scores[episode_starts] = 0.0
        legal = self.padding if legal is None else legal
        if legal is not None:
            scores = np.where(legal, scores, -np.inf)
        if self.gumbel:
            return (scores + self.noise[step]).argmax(-1)
        if not self.mirror_map.accepts_numpy:
            probabilities = self.mirror_map.solve(th.from_numpy(scores))[0].numpy()
        else:
            probabilities = self.mirror_map.solve(scores[0, 0] if self.shape == (1, 1) else scores)[0]
        return sample_choices(probabilities, self.noise[step])

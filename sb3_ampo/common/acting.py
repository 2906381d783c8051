"""Choosing actions during a rollout."""

from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.distribution import draw_gaussian
from sb3_ampo.common.overrides import has_hooks, overrides
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.mirror_maps import Entropy
from sb3_ampo.spaces.actions import sample_choices


class Actor:
    """Samples from a policy for one rollout, in NumPy, with the random numbers drawn in advance."""

    state: np.ndarray | None = None  # a recurrent policy's, after the latest step
    memory: np.ndarray | None = None  # that, and the state before the step

    def __init__(
        self, policy: ProjectionPolicy, n_steps: int, n_envs: int, uniform_first_action: bool, rng: np.random.Generator
    ) -> None:
        self.policy, self.uniform_first_action = policy, uniform_first_action
        self.layout = layout = numpy_twin(policy.layout)
        self.score = policy.scorer()
        self.shape = (n_envs, *layout.table_shape)
        size: tuple[int, ...]
        if layout.continuous:
            draw: Any = partial(rng.standard_normal, dtype=np.float32)
            self._sample, size = self._sample_gaussian, self.shape[:2]
        else:
            self.solve, self.padding = policy.mirror_map.numpy_solver(), layout.real if layout.padded else None
            # The largest of scores plus Gumbel noise is a draw from the softmax, with no projection to compute.
            self.gumbel = type(policy.mirror_map) is Entropy and layout.width <= 64
            draw = rng.gumbel if self.gumbel else rng.random
            self._sample, size = self._sample_table, (*self.shape[:2], self.shape[2] if self.gumbel or layout.packed else 1)
        self.noise = chain.from_iterable(draw(size=(n_steps, *size)) for _ in count())

    def recall(self, state: np.ndarray | None) -> None:
        """Go on from where the last rollout ended."""

    def act(self, observations: Any, legal: np.ndarray | None, episode_starts: Any) -> tuple[np.ndarray, Any]:
        """Choices, (n_envs, n_components), and the actions for the env."""
        scores = self._scores(observations, episode_starts)
        if self.uniform_first_action:
            scores[episode_starts] = 0.0
        choices = self._sample(scores, legal)
        return choices, self.layout.for_each_env(self.layout.to_env(choices))

    def _scores(self, observations: Any, episode_starts: Any) -> np.ndarray:
        return self.score(observations)

    def _sample_gaussian(self, scores: np.ndarray, legal: Any) -> np.ndarray:
        return draw_gaussian(scores, next(self.noise))

    def _sample_table(self, scores: np.ndarray, legal: Any) -> np.ndarray:
        legal = self.padding if legal is None else legal
        if legal is not None:
            scores = np.where(legal, scores, -np.inf)
        if self.gumbel:
            return self.layout.pick(_largest, scores + next(self.noise))
        return self.layout.pick(self._project_and_sample, scores, next(self.noise))

    def _project_and_sample(self, scores: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        return sample_choices(self.solve(scores[0, 0] if scores.shape[:2] == (1, 1) else scores)[0], uniforms)


class RecurrentActor(Actor):
    state: np.ndarray

    def recall(self, state: np.ndarray | None) -> None:
        policy: Any = self.policy
        self.step = policy.stepper()
        self.state = np.zeros((self.shape[0], *policy.state_shape), np.float32) if state is None else state

    def _scores(self, observations: Any, episode_starts: Any) -> np.ndarray:
        before = self.state * ~episode_starts[:, None, None, None]
        scores, self.state = self.step(observations, before)
        self.memory = np.concatenate([before[:, None], self.state[:, None]], 1)
        return scores


class ForwardActor(Actor):
    """Calls the policy, as PPO does, for one whose way from scores to actions is the user's own."""

    @th.no_grad()
    def act(self, observations: Any, legal: np.ndarray | None, episode_starts: Any) -> tuple[np.ndarray, Any]:
        policy, layout = self.policy, self.layout
        masks = {} if legal is None else {"action_masks": legal[:, layout.real]}
        actions = policy(obs_as_tensor(observations, policy.device), **masks)[0]
        choices, actions = policy.layout.to_choices(actions).cpu().numpy(), layout.for_each_env(actions)
        if self.uniform_first_action:
            uniform = self._sample(np.zeros(self.shape, np.float32), legal)[episode_starts]
            choices[episode_starts], actions[episode_starts] = uniform, layout.for_each_env(layout.to_env(uniform))
        return choices, actions


def actor_class(policy: ProjectionPolicy) -> type[Actor]:
    if policy.recurrent:
        return RecurrentActor
    own_way = overrides(policy, "forward", "get_distribution", "probabilities", "project", "choose") or has_hooks(policy)
    return ForwardActor if own_way else Actor


def _largest(table: np.ndarray) -> np.ndarray:
    return table.argmax(-1)

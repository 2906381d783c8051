"""DeepMind Control, and control tasks whose velocities are hidden."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dmc(gym.Env):
    """From states, with each action held for two frames, as the published figures have it.

    An episode has 500 steps and pays at most 1,000.

    :param name: the domain and the task, as in ``cheetah-run``
    :param hidden: the names of observations to leave out
    """

    def __init__(self, name: str, hidden: tuple[str, ...] = ()) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")  # or the import looks for a display
        from dm_control import suite

        self.env = suite.load(*name.split("-"))
        actions, observations = self.env.action_spec(), self.env.observation_spec()
        self.shown = [key for key in observations if key not in hidden]
        size = sum(int(np.prod(observations[key].shape)) for key in self.shown)
        self.action_space = spaces.Box(actions.minimum.astype(np.float32), actions.maximum.astype(np.float32), actions.shape)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.env.task.random.seed(seed)
        return self._observe(self.env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        first, second = self.env.step(action), self.env.step(action)
        return self._observe(second), float(first.reward + second.reward), False, second.last(), {}

    def _observe(self, step: Any) -> np.ndarray:
        return np.concatenate([np.ravel(step.observation[key]) for key in self.shown], dtype=np.float32)


def partly_observed(env_id: str, shown: list[int]) -> gym.Env:
    """A registered env that shows only some entries of its observation."""
    env = gym.make(env_id).unwrapped
    space: Any = env.observation_space
    return gym.wrappers.TransformObservation(env, lambda full: full[shown], spaces.Box(space.low[shown], space.high[shown]))

"""Registered envs with other actions than their own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def rescaled(env_id: str, low: float, high: float) -> gym.Env:
    """The same task, in other units of action."""
    return gym.wrappers.RescaleAction(gym.make(env_id), np.float32(low), np.float32(high))


class Rewired(gym.Wrapper):
    """After so many steps, each action does what its mirror image did."""

    def __init__(self, env_id: str, after: int) -> None:
        super().__init__(gym.make(env_id))
        self.steps_left = after

    def step(self, action: Any) -> Any:
        self.steps_left -= 1
        if self.steps_left < 0:
            space: Any = self.action_space
            action = (space.n - 1 if isinstance(space, spaces.Discrete) else space.low + space.high) - action
        return super().step(action)

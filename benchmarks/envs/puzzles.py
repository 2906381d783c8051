"""Small tasks with discrete actions, each of which asks for one skill: masks, memory or exploration."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv


class MaskedTaxi(TaxiEnv):
    """Taxi's own mask, by sb3-contrib's convention."""

    def action_masks(self) -> np.ndarray:
        return self.action_mask(self.s).astype(bool)


class RecallCue(gym.Env):
    """One of four cues shows at the first step, and must be named ``delay`` steps later. Until then one can only wait."""

    N_CUES = 4
    observation_space = spaces.Discrete(N_CUES + 2)  # the cues, nothing, and the question
    action_space = spaces.Discrete(N_CUES + 1)

    def __init__(self, delay: int = 20) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(self.N_CUES)), 0
        return self.cue, {}

    def action_masks(self) -> np.ndarray:
        return (np.arange(self.N_CUES + 1) < self.N_CUES) == (self.steps == self.delay)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        asked, self.steps = self.steps == self.delay, self.steps + 1
        return self.N_CUES + (self.steps == self.delay), float(asked and action == self.cue), asked, False, {}


class DeepSea(gym.Env):
    """Osband et al.'s chain: only n right moves in a row pay 1, each costs 0.01/n, and the right action differs by cell."""

    def __init__(self, n: int = 20) -> None:
        self.n, self.right = n, np.random.default_rng(n).integers(2, size=(n, n))
        self.observation_space, self.action_space = spaces.Discrete(n * n + 1), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        right = action == self.right[self.row, self.column]
        self.row, self.column = self.row + 1, max(self.column + (1 if right else -1), 0)
        done = self.row == self.n
        reward = float(self.column == self.n) - right * 0.01 / self.n
        return self.n**2 if done else self.row * self.n + self.column, reward, done, False, {}


class Knapsack(gym.Env):
    """Pack new random items, one a step, until none fits. The mask hides those that are packed or too heavy."""

    N_ITEMS, CAPACITY = 10, 2.0
    observation_space = spaces.Box(0, CAPACITY, (2 * N_ITEMS + 1,), np.float32)  # values, weights, room
    action_space = spaces.Discrete(N_ITEMS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.values, self.weights = self.np_random.uniform(0.1, 1, (2, self.N_ITEMS))
        self.room = self.CAPACITY
        return self._observe(), {}

    def action_masks(self) -> np.ndarray:
        return (self.weights > 0) & (self.weights <= self.room)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.action_masks()[action]:
            return self._observe(), 0.0, True, False, {}
        reward, self.room = float(self.values[action]), self.room - self.weights[action]
        self.values[action] = self.weights[action] = 0
        return self._observe(), reward, not self.action_masks().any(), False, {}

    def controller(self, observation: np.ndarray) -> int:
        """The item with the most value for its weight."""
        return int(np.argmax(self.action_masks() * self.values / np.maximum(self.weights, 0.1)))

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.values, self.weights, [self.room]], dtype=np.float32)

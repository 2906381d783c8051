"""The benchmarks' own tasks, under ids such as ``benchmarks.envs:MaskedTaxi-v0``."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv


class MaskedTaxi(TaxiEnv):
    """Taxi's own mask, by sb3-contrib's convention."""

    def action_masks(self) -> np.ndarray:
        return self.action_mask(self.s).astype(bool)


class PixelCatch(gym.Env):
    """Move a paddle under a falling ball, from a 36×36 image. A catch pays 1 and a miss −1; chance scores −2/3."""

    CELLS, CELL_PIXELS = 6, 6
    observation_space = spaces.Box(0, 255, (CELLS * CELL_PIXELS, CELLS * CELL_PIXELS, 1), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height = 0
        self.ball, self.paddle = self.np_random.integers(self.CELLS, size=2)
        return self._image(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action - 1, 0), self.CELLS - 1)
        self.height += 1
        landed = self.height == self.CELLS - 1
        return self._image(), float(landed) * (1 if self.ball == self.paddle else -1), landed, False, {}

    def _image(self) -> np.ndarray:
        cells = np.zeros((self.CELLS, self.CELLS, 1), np.uint8)
        cells[-1, self.paddle], cells[self.height, self.ball] = 128, 255
        return cells.repeat(self.CELL_PIXELS, 0).repeat(self.CELL_PIXELS, 1)


gym.register("MaskedTaxi-v0", MaskedTaxi, max_episode_steps=200, reward_threshold=0)
gym.register("PixelCatch-v0", PixelCatch, reward_threshold=0.9)

"""Tasks that are seen as 36×36 images, the smallest that NatureCNN takes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_BACKGROUND = np.random.default_rng(0).integers(70, 150, (9, 9, 1)).repeat(4, 0).repeat(4, 1).astype(np.uint8)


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


class FineCatch(PixelCatch):
    """With a ball and a paddle of half the size. Chance scores −5/6."""

    CELLS, CELL_PIXELS = 12, 3


class BusyCatch(FineCatch):
    """With a black paddle, before a patterned background."""

    def _image(self) -> np.ndarray:
        image = super()._image()
        return np.where(image == 0, _BACKGROUND, image * (image == 255))


class BoardCatch(gym.ObservationWrapper):
    """``FineCatch`` as a board, whose cells are empty, the paddle or the ball."""

    def __init__(self) -> None:
        super().__init__(FineCatch())
        self.observation_space = spaces.MultiDiscrete([3] * FineCatch.CELLS**2)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[:: FineCatch.CELL_PIXELS, :: FineCatch.CELL_PIXELS].ravel().astype(int) // 127


class BesideAScreen(gym.ObservationWrapper):
    """Its own observation, and an image of a game of Catch that has no bearing on it."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id))
        self.game = gym.wrappers.Autoreset(BusyCatch())
        self.game.reset(seed=0)
        self.observation_space = spaces.Dict(image=self.game.observation_space, state=self.env.observation_space)

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"image": self.game.step(1)[0], "state": observation}


class PixelPendulum(gym.ObservationWrapper):
    """Its tip is a spot before a patterned background. A second channel shows where it was a step ago."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = spaces.Box(0, 255, (36, 36, 2), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        angles = np.arctan2(observation[1], observation[0]) - np.array([0, 0.05]) * observation[2]
        down, right = np.mgrid[:36, :36][..., None] - 17.5
        squared_distances = (down + 14 * np.cos(angles)) ** 2 + (right - 14 * np.sin(angles)) ** 2
        return (_BACKGROUND + 100 * np.exp(-squared_distances / 8)).astype(np.uint8)

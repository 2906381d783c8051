"""Tasks whose rewards take only a few values, and are nearly all costs."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Queues(gym.Env):
    """One server chooses among four queues. Each waiting job costs at every step."""

    ARRIVAL, SERVICE, COSTS, ROOM = 0.14, (0.9, 0.8, 0.6, 0.7), (1, 2, 1, 3), 50
    observation_space, action_space = spaces.Box(0, ROOM, (4,)), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.jobs = np.zeros(4)
        return self.jobs.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.jobs[action] -= self.jobs[action] > 0 and self.np_random.random() < self.SERVICE[action]
        self.jobs = np.minimum(self.jobs + (self.np_random.random(4) < self.ARRIVAL), self.ROOM)
        return self.jobs.astype(np.float32), -float(self.jobs @ self.COSTS), False, False, {}


class Stock(gym.Env):
    """Order up to 10 a day, for a demand of about 4. Stock costs 1 a day, a backlog 5 and an order 3."""

    LIMIT = 20
    observation_space, action_space = spaces.Discrete(2 * LIMIT + 1, start=-LIMIT), spaces.Discrete(11)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.level = 0
        return self.level, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict]:
        self.level = min(max(self.level + int(action) - int(self.np_random.poisson(4)), -self.LIMIT), self.LIMIT)
        return self.level, -float(max(self.level, -5 * self.level) + 3 * (action > 0)), False, False, {}


class Misses(gym.Env):
    """A ball falls onto one of 7 places every 7 steps. It costs 1 unless the paddle is there."""

    observation_space, action_space = spaces.Box(0, 7, (3,)), spaces.Discrete(3)

    def observe(self) -> np.ndarray:
        return np.array([self.paddle, self.ball, self.height], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.paddle, self.ball, self.height = 3, self.np_random.integers(7), 7
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle, self.height = min(max(self.paddle + int(action) - 1, 0), 6), self.height - 1
        missed = not self.height and self.paddle != self.ball
        if not self.height:
            self.ball, self.height = self.np_random.integers(7), 7
        return self.observe(), -float(missed), False, False, {}


class Repair(gym.Env):
    """A part fails ever more often as it ages, which costs 100. Replacing it in time costs 10."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost = 10 if action else 100 * (self.np_random.random() < 0.3 * ((self.age + 1) / 60) ** 3)
        self.age = 0 if cost else self.age + 1
        return np.array([self.age], np.float32), -float(cost), False, False, {}


class Pits(gym.Env):
    """The far corner of a room pays 5. A pit on the way costs 1, and either ends the episode.

    :param blur: the deviation of noise in the observed place, under which no state ever repeats
    """

    SIDE, MOVES = 16, ((1, 0), (0, 1), (-1, 0), (0, -1))
    PITS = ((3, 1), (2, 4), (6, 5), (9, 2), (5, 9), (1, 11), (10, 8), (13, 5), (8, 13), (12, 11), (14, 9), (11, 14))
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(4)

    def __init__(self, blur: float = 0.0) -> None:
        self.blur = blur

    def observe(self) -> np.ndarray:
        return self.np_random.normal(self.place, self.blur).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = np.zeros(2, int)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place = (self.place + self.MOVES[action]).clip(0, self.SIDE - 1)
        reward = 5.0 * (self.place == self.SIDE - 1).all() - (tuple(self.place) in self.PITS)
        return self.observe(), float(reward), bool(reward), False, {}

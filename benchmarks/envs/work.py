"""Tasks shaped like users' own, with Box actions. A ``controller`` is a hand rule, for scale."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Thermal(gym.Env):
    """Three coupled heaters track set points. The right steady input is a real number; error and chatter cost."""

    K = np.array([[1.0, 0.25, 0.0], [0.25, 1.0, 0.25], [0.0, 0.25, 1.0]])
    T, RATE = 100, 0.2

    def __init__(self, smooth: float = 0.1) -> None:
        self.smooth = smooth
        self.observation_space = spaces.Box(-4, 4, (9,), np.float32)  # error, set point, last input
        self.action_space = spaces.Box(-1, 1, (3,), np.float32)

    def _observe(self) -> Any:
        return np.concatenate([self.ref - self.x, self.ref, self.u]).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.x, self.ref = self.np_random.uniform(-0.5, 0.5, (2, 3))
        self.u, self.t = np.zeros(3), 0
        return self._observe(), {}

    def step(self, a: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        a = np.clip(np.asarray(a, float), -1, 1)
        du, self.u = a - self.u, a
        self.x = self.x + self.RATE * (self.K @ a - self.x)
        self.t += 1
        err, chatter = np.abs(self.ref - self.x).mean(), np.abs(du).mean()
        return self._observe(), float(-err - self.smooth * chatter), False, self.t >= self.T, {"err": err, "du": chatter}

    @classmethod
    def controller(cls, obs: np.ndarray, gain: float = 1.0, feed: float = 1.0) -> np.ndarray:
        """Feed-forward plus P. feed=0, gain=1.5 is the plant's old, droopy controller."""
        return np.clip(np.linalg.solve(cls.K, feed * obs[3:6] + gain * obs[:3]), -1, 1).astype(np.float32)


class Portfolio(gym.Env):
    """n long-short positions, AR(1) signals, noise five times the signal, a risk charge and a trading cost."""

    def __init__(self, n: int = 20, noise: float = 5.0) -> None:
        self.n, self.noise = n, noise
        self.observation_space = spaces.Box(-10, 10, (2 * n,), np.float32)
        self.action_space = spaces.Box(-1, 1, (n,), np.float32)

    def _observe(self) -> Any:
        return np.concatenate([self.s, self.w]).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.s, self.w, self.t = self.np_random.normal(size=self.n), np.zeros(self.n), 0
        return self._observe(), {}

    def step(self, a: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        a = np.clip(np.asarray(a, float), -1, 1)
        mean = a @ self.s - a @ a - 0.1 * np.abs(a - self.w).sum()
        reward = mean + self.noise * a @ self.np_random.standard_t(4, self.n) / 2**0.5
        self.w, self.t = a, self.t + 1
        self.s = np.clip(0.9 * self.s + 0.436 * self.np_random.normal(size=self.n), -10, 10)
        return self._observe(), float(reward / self.n), False, self.t >= 100, {"mean": mean / self.n}

    def controller(self, obs: np.ndarray) -> np.ndarray:
        return np.clip(obs[: self.n] / 2, -1, 1)


class Joints(gym.Env):
    """Placeholder bounds of ±100, where the useful actions are near ±1. Standing still scores about −20."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-100, 100, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.error, self.t = self.np_random.uniform(-1, 1, 2), 0
        return self.error.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.error, self.t = self.error + 0.2 * action, self.t + 1
        return self.error.astype(np.float32), -float(np.abs(self.error).sum()), False, self.t == 20, {}

    def controller(self, obs: np.ndarray) -> np.ndarray:
        return -5 * obs


class Reach(gym.Env):
    """A point must get within `tol` of a goal in `dim` dimensions. Reward -1 until it is there. Fetch's layout."""

    def __init__(self, dim: int = 3, tol: float = 0.1) -> None:
        self.dim, self.tol = dim, tol
        box = spaces.Box(-1, 1, (dim,), np.float32)
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Box(-1, 1, (dim,), np.float32)

    def _observe(self) -> Any:
        return {
            "observation": self.x.astype(np.float32),
            "achieved_goal": self.x.astype(np.float32),
            "desired_goal": self.g.astype(np.float32),
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.x, self.g = self.np_random.uniform(-0.8, 0.8, (2, self.dim))
        self.t = 0
        return self._observe(), {}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > self.tol).astype(np.float32)

    def step(self, a: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.x, self.t = np.clip(self.x + 0.15 * np.clip(a, -1, 1), -1, 1), self.t + 1
        reward = float(self.compute_reward(self.x, self.g, {}))
        return self._observe(), reward, False, self.t >= 40, {"is_success": reward == 0}


class Inventory(gym.Env):
    """Order three goods, which arrive a step later, against a seasonal demand. Nothing is scaled, and orders are one-sided."""

    DEMAND, SEASON = np.array([5.0, 20.0, 60.0]), 20
    observation_space = spaces.Box(-1, np.inf, (5,), np.float32)  # stocks, the season's sine and cosine
    action_space = spaces.Box(0, 200, (3,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.t = self.DEMAND.copy(), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        order = np.clip(action, 0, 200)
        sold = np.minimum(self.stock, self.np_random.poisson(self._mean_demand(self.t)))
        left = self.stock - sold
        self.stock, self.t = np.minimum(left + order, 400), self.t + 1
        return self._observe(), float((2 * sold - order - 0.2 * left).sum()), False, self.t == 2 * self.SEASON, {}

    def controller(self, obs: np.ndarray) -> np.ndarray:
        """Order up to the next step's demand and one deviation more."""
        demand, left = self._mean_demand(self.t + 1), np.maximum(obs[:3] - self._mean_demand(self.t), 0)
        return np.maximum(demand + np.sqrt(demand) - left, 0).astype(np.float32)

    def _mean_demand(self, t: int) -> np.ndarray:
        return self.DEMAND * (1 + 0.5 * np.sin(2 * np.pi * t / self.SEASON))

    def _observe(self) -> np.ndarray:
        angle = 2 * np.pi * self.t / self.SEASON
        return np.array([*self.stock, np.sin(angle), np.cos(angle)], np.float32)

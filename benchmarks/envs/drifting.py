"""Regulators whose states have no bound, and whose episodes do not end early. Under random actions their costs run away."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

_STEP, _EFFORT, _NOISE = 0.1, 0.01, 0.01
# For dx/dt = Ax + Bu: A, B, and the largest action.
SYSTEMS: dict[str, tuple[Any, Any, float]] = {
    "mass": (np.kron(np.eye(2), np.eye(2, k=1)), np.eye(4)[:, 1::2], 1),
    "chain": (np.eye(3, k=1), np.eye(3)[:, 2:], 3),
    "saddle": ([[0, 1, 0, 0], [1, 0, 0.5, 0], [0, 0, 0, 1], [0.5, 0, 1, 0]], np.eye(4)[:, 1::2], 3),
    "beam": (np.diag([1, 2, 1], k=1), np.eye(4)[:, 3:], 5),
    "orbit": ([[0, 1, 0, 0], [0.75, 0, 0, 1], [0, 0, 0, 1], [0, -1, 0, 0]], np.eye(4)[:, 1::2], 2),
}


class Linear(gym.Env):
    """One of ``SYSTEMS``, with a quadratic cost.

    :param discrete: whether each entry of the action is one of its bounds, or 0
    """

    def __init__(self, system: str, discrete: bool = False) -> None:
        drift, push, self.bound = SYSTEMS[system]
        n_states, n_entries = push.shape
        self.drift, self.push, self.discrete = np.eye(n_states) + _STEP * np.array(drift), _STEP * push, discrete
        self.observation_space = spaces.Box(-np.inf, np.inf, (n_states,))
        self.action_space = (
            spaces.MultiDiscrete([3] * n_entries) if discrete else spaces.Box(-self.bound, self.bound, (n_entries,))
        )
        effort = _EFFORT * np.eye(n_entries)
        pushed = self.push.T @ solve_discrete_are(self.drift, self.push, np.eye(n_states), effort)
        self.gain = np.linalg.solve(effort + pushed @ self.push, pushed @ self.drift)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.5, 0.5, len(self.drift))
        return self.state.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        force = (action - 1.0) * self.bound if self.discrete else action
        self.state = self.drift @ self.state + self.push @ force + _NOISE * self.np_random.normal(size=len(self.drift))
        return self.state.astype(np.float32), -float(self.state @ self.state + _EFFORT * force @ force), False, False, {}

    def rule(self, observation: np.ndarray) -> np.ndarray:
        """The linear-quadratic regulator, which is optimal as long as the bounds do not cut it."""
        force = (-self.gain @ observation).clip(-self.bound, self.bound)
        return (force / self.bound).round() + 1 if self.discrete else force


class Quadrotor(gym.Env):
    """Two rotors in a vertical plane, which are to hover at the origin."""

    GRAVITY, STEP = 9.81, 0.05
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (7,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.pose, self.speed = self.np_random.uniform(-1, 1, (2, 3)) * [[1, 1, 0.2], [0.2] * 3]
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        thrust, tilt = self.GRAVITY * (1 + action.mean()), self.pose[2]
        self.speed += self.STEP * np.array(
            [-thrust * np.sin(tilt), thrust * np.cos(tilt) - self.GRAVITY, 10 * (action[0] - action[1])]
        )
        self.pose += self.STEP * self.speed
        return self._observe(), -float(self.pose[:2] @ self.pose[:2] + 0.1 * self.speed @ self.speed), False, False, {}

    def rule(self, observation: np.ndarray) -> np.ndarray:
        """Two nested PD controllers."""
        across, up, sine, cosine, drift, climb, spin = observation
        wanted = np.clip(3 * (across + drift) / self.GRAVITY, -0.6, 0.6)
        turn, lift = 1.5 * (wanted - np.arctan2(sine, cosine)) - 0.4 * spin, -4 * (up + climb) / self.GRAVITY
        return np.clip([lift + turn, lift - turn], -1, 1)

    def _observe(self) -> np.ndarray:
        return np.array([*self.pose[:2], np.sin(self.pose[2]), np.cos(self.pose[2]), *self.speed], np.float32)

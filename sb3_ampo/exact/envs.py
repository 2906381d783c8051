"""From Gymnasium's toy-text envs to arrays, and from arrays back to an env."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ampo.exact.checks import check_size


def read_toy_text(env: gym.Env) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transitions, expected rewards and the start distribution."""
    model, start = (getattr(env.unwrapped, name, None) for name in ("P", "initial_state_distrib"))
    if model is None or start is None:
        raise ValueError(f"{env} has no known model: it needs P and initial_state_distrib, as FrozenLake and Taxi have")
    n_states, n_actions = len(model), len(model[0])
    check_size("transitions", (n_states, n_actions, n_states))
    transitions, rewards = np.zeros((n_states, n_actions, n_states)), np.zeros((n_states, n_actions))
    ends, goes_on = np.zeros((2, n_states, n_states), dtype=bool)
    for state, action in np.ndindex(n_states, n_actions):
        for probability, successor, reward, terminated in model[state][action]:
            transitions[state, action, successor] += probability
            rewards[state, action] += probability * reward
            (ends if terminated else goes_on)[state, successor] |= probability > 0
    terminal, live = ends.any(0), np.asarray(start) > 0
    while (reached := live | goes_on[live].any(0)).sum() > live.sum():
        live = reached
    if (ambiguous := np.flatnonzero(terminal & live)).size:
        raise ValueError(f"Episodes both end in state {ambiguous[0]} and go on from it, so it cannot be made absorbing")
    transitions[terminal], rewards[terminal] = np.eye(n_states)[terminal, None], 0.0
    return transitions, rewards, start


class TabularEnv(gym.Env):
    """Observations are state indices, and rewards are the expected ones. An absorbing state with no reward terminates."""

    def __init__(self, transitions: np.ndarray, rewards: np.ndarray, start: np.ndarray) -> None:
        self.observation_space, self.action_space = spaces.Discrete(len(start)), spaces.Discrete(rewards.shape[1])
        self.transitions, self.rewards, self.start = transitions, rewards, start
        self.terminal = ((np.einsum("sas->sa", transitions) == 1) & (rewards == 0)).all(1)
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._draw(self.start)
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        reward = float(self.rewards[self.state, action])
        self.state = self._draw(self.transitions[self.state, action])
        return self.state, reward, bool(self.terminal[self.state]), False, {}

    def _draw(self, probabilities: np.ndarray) -> int:
        return int(self.np_random.multinomial(1, probabilities).argmax())

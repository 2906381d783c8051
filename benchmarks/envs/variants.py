"""Registered envs with other observations, actions, rewards or ends than their own."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def rescaled(env_id: str, low: float, high: float) -> gym.Env:
    """The same task, in other units of action."""
    return gym.wrappers.RescaleAction(gym.make(env_id), np.float32(low), np.float32(high))


def with_placeholders(env_id: str, bound: float, clips: bool = False) -> gym.Env:
    """It claims far wider bounds than it has use for.

    :param clips: whether actions are clipped to the real bounds on the way in, so that larger ones cost no more
    """
    env = (gym.wrappers.ClipAction if clips else gym.Wrapper)(gym.make(env_id))
    env.action_space = spaces.Box(-bound, bound, env.action_space.shape)
    return env


def shown_as(env_id: str, convert: Callable[[np.ndarray], np.ndarray]) -> gym.Env:
    """The same observations in another shape or unit: as bytes if ``convert`` gives those, and else as floats."""
    env = gym.make(env_id)
    example = convert(env.observation_space.sample())
    dtype, bounds = (np.uint8, (0, 255)) if example.dtype == np.uint8 else (np.float32, (-np.inf, np.inf))
    space = spaces.Box(*bounds, example.shape, dtype)
    return gym.wrappers.TransformObservation(env, lambda observation: convert(observation).astype(dtype), space)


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


class Cluttered(gym.ObservationWrapper):
    """Its observations end in entries that have no bearing on the task: normal draws of deviation 1.

    :param lasting: their correlation from one step to the next. At 1 they are constant within an episode
    """

    def __init__(self, env_id: str, n_entries: int, lasting: float) -> None:
        super().__init__(gym.make(env_id))
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(self.observation_space) + n_entries,))
        self.n_entries, self.lasting, self.rng = n_entries, lasting, np.random.default_rng(0)

    def reset(self, **arguments: Any) -> Any:
        self.clutter = self.rng.normal(size=self.n_entries)
        return super().reset(**arguments)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.clutter = self.lasting * self.clutter + np.sqrt(1 - self.lasting**2) * self.rng.normal(size=self.n_entries)
        return np.concatenate([observation, self.clutter], dtype=np.float32)


class Gappy(gym.ObservationWrapper):
    """One observation in 50 is lost, and reads −9999 throughout."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id))
        self.observation_space, self.rng = spaces.Box(-np.inf, np.inf, self.observation_space.shape), np.random.default_rng(0)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.full_like(observation, -9999) if self.rng.random() < 0.02 else observation


class Terminating(gym.Wrapper):
    """It reports its time limit as ``terminated``, as many hand-written envs do."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id))

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, False, info


class JudgedAtTheEnd(Terminating):
    """Only the last step pays, by this entry of its info."""

    def __init__(self, env_id: str, key: str) -> None:
        super().__init__(env_id)
        self.key = key

    def step(self, action: Any) -> Any:
        observation, _, over, truncated, info = super().step(action)
        return observation, float(info[self.key]) if over else 0.0, over, truncated, info

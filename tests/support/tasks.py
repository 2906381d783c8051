"""Cheap tasks that take some learning, and whose best returns are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """The far end pays 1. Stepping out at the near end pays 0.1 at once."""

    LENGTH = 5
    observation_space, action_space = spaces.Box(0, LENGTH, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 1, 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.steps = self.place + 2 * int(action) - 1, self.steps + 1
        reward = {0: 0.1, self.LENGTH: 1.0}.get(self.place, 0.0)
        return np.float32([self.place]), reward, reward > 0, self.steps == 20, {}


class PointMass(gym.Env):
    """A force must bring a mass to the origin and stop it there. Doing nothing returns −1, and the best about −0.17."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed, self.steps = self.np_random.choice([-1.0, 1.0]), 0.0, 0
        return np.float32([self.place, self.speed]), {}

    def step(self, action):
        self.speed += 0.1 * float(action[0])
        self.place, self.steps = self.place + self.speed, self.steps + 1
        return np.float32([self.place, self.speed]), -min(abs(self.place), 2) / 16, False, self.steps == 16, {}


class Alarm(gym.Env):
    """The observation is nearly always 0, and else one of the codes. Each code asks for an action of its own."""

    def __init__(self, codes, high):
        self.codes, self.observation_space, self.action_space = codes, spaces.Box(0, high, (1,)), spaces.Discrete(len(codes))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(len(self.codes)) if self.np_random.random() < 0.02 else None
        return np.float32([0 if self.answer is None else self.codes[self.answer]]), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0 if self.answer is None else 1.0 if action == self.answer else -1.0, True, False, {}


class Contexts(gym.Env):
    """One step, in which the ``best`` action of each of four states pays 1."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, noise=0.0):
        self.noise, self.best = noise, [0, 1, 0, 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(4)
        return self.state, {}

    def step(self, action):
        return 0, (action == self.best[self.state]) + self.noise * self.np_random.normal(), True, False, {}

"""Envs for the tests of export and of the Zoo."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HYBRID = spaces.Dict(force=spaces.Box(-1, 1, (1,)), tool=spaces.Discrete(3))


class Drift(gym.Env):
    """Episodes of five steps with random observations, of any spaces. It pays for a large last entry of the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy(observation_space), action_space
        self.source = deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.source.seed(seed)
        self.steps = 0
        return self.source.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.source.sample(), float(spaces.flatten(self.action_space, action)[-1]), False, self.steps == 5, {}


class Workshop(Drift):
    """Tuple observations, hybrid actions, and one legal tool at a time. It cannot be built without its ``wage``."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, wage, nested=False, render_mode=None):
        room = spaces.Dict(room=spaces.Discrete(2)) if nested else spaces.Discrete(2)
        super().__init__(spaces.Tuple([spaces.Box(0, 9, (2,)), room]), HYBRID)
        self.wage, self.render_mode = wage, render_mode

    def action_masks(self):
        return np.arange(3) == self.steps % 3

    def step(self, action):
        assert self.action_masks()[action["tool"]], "illegal action"
        observation, _, *rest = super().step(action)
        return observation, self.wage, *rest

    def render(self):
        return np.full((16, 16, 3), 40 * self.steps, np.uint8)


def camera():
    return Drift(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(3))


def keyed():
    return Drift(spaces.Dict(position=spaces.Box(10, 50, (2,), np.float64), speed=spaces.Box(-1, 1, (1,))), HYBRID)


for name, entry_point in {"Workshop-v0": Workshop, "Camera-v0": camera, "Keyed-v0": keyed}.items():
    gym.register(name, entry_point)

"""Small envs whose right answers are known."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from tests.support.spaces import NESTED

AGENTS = [AMPO, MDPO, NPGLogLinear]
every_agent = pytest.mark.parametrize("agent", AGENTS)


def build(agent, env, **options):
    """Any agent with the policy that suits the env, and short rollouts."""
    keyed = isinstance(getattr(env, "observation_space", None), spaces.Dict)
    policy = "LinearPolicy" if agent is NPGLogLinear else "MultiInputPolicy" if keyed else "MlpPolicy"
    return agent(options.pop("policy", policy), env, **{"n_steps": 64, "seed": 0, "device": "cpu"} | options)


def build_incurious(agent, env, **options):
    """For a test of what is learned in a few hundred steps, which curiosity would spend on exploring."""
    return build(agent, env, **({} if agent is NPGLogLinear else {"curiosity": 0}) | options)


def plain(agent, **settings):
    """Options under which the policy that acts is the one fitted to the env's own advantages."""
    return {} if agent is NPGLogLinear else {"curiosity": 0, "settings": {"averaging": 0} | settings}


def extremes(space):
    """Two values of a space that differ in every entry."""
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(extremes, space), strict=True))
    if isinstance(space, spaces.Dict):
        return [{key: extremes(leaf)[side] for key, leaf in space.items()} for side in (0, 1)]
    if isinstance(space, spaces.Box):
        far = np.array([-300, 500])  # NumPy 2.5 refuses a plain integer that the space's dtype cannot hold
        ends = np.where(space.bounded_below, space.low, far[0]), np.where(space.bounded_above, space.high, far[1])
    elif isinstance(space, spaces.MultiBinary):
        ends = np.zeros(space.shape), np.ones(space.shape)
    else:
        ends = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    return [np.asarray(end).astype(space.dtype)[()] for end in ends]


class Cue(gym.Env):
    """One step. The observation is one of two cues, and each asks for its own end of the action space."""

    def __init__(self, observation_space=None, action_space=None, reward_scale=1.0):
        self.observation_space = observation_space if observation_space is not None else spaces.Box(-1, 1, (2,))
        self.action_space = action_space if action_space is not None else spaces.Discrete(3)
        self.cues, self.answers = extremes(self.observation_space), extremes(self.action_space)
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return self.cues[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        answer, other = self.answers[self.side], self.answers[1 - self.side]
        reward = np.mean(action == answer)
        if self.action_space.dtype.kind == "f":  # a Gaussian policy may never draw the very end
            reward = (reward + np.mean((action - other) / (answer - other))) / 2
        return self.cues[self.side], self.reward_scale * float(reward), True, False, {}


class Ends(gym.Env):
    """One step, in which each of two cues asks for its own end of every entry of any action space."""

    def __init__(self, observation_space=None, action_space=NESTED):
        self.observation_space, self.action_space = observation_space or spaces.Discrete(2), action_space
        self.cues, self.answers = extremes(self.observation_space), extremes(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return self.cues[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        taken, wanted = (spaces.flatten(self.action_space, a) for a in (action, self.answers[self.side]))
        return self.cues[self.side], float(np.mean(taken == wanted)), False, True, {}


class MaskedBandit(gym.Env):
    """Higher choices pay more, but a random half is illegal, and the observation does not say which."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, sizes=(6,)):
        self.sizes = np.array(sizes)
        self.action_space = spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
        self.offsets = np.cumsum(sizes) - sizes

    def action_masks(self):
        return self.mask

    def observe(self):
        self.mask = self.np_random.random(self.sizes.sum()) < min(0.5, 3 / self.sizes.max())
        self.mask[self.offsets + self.np_random.integers(self.sizes)] = True
        return np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.mask[self.offsets + action].all(), "illegal action"
        self.steps += 1
        return self.observe(), float(np.mean(action / self.sizes)), False, self.steps == 3, {}


class Scripted(gym.Env):
    """The observation is the step number. Each episode pays ``rewards`` in turn, whatever the agent does."""

    action_space = spaces.Discrete(2)

    def __init__(self, rewards, terminates=False, truncates=True, observe=float):
        self.observation_space = spaces.Box(0, 10, (1,))
        self.rewards, self.terminates, self.truncates, self.observe = rewards, terminates, truncates, observe

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([self.observe(0)]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == len(self.rewards)
        observation = np.float32([self.observe(self.steps)])
        return observation, self.rewards[self.steps - 1], over and self.terminates, over and self.truncates, {}


class Fragile(Cue):
    """Under seed 1 its first step raises, or kills the process."""

    def __init__(self, fatal=False):
        super().__init__()
        self.fatal, self.doomed = fatal, False

    def reset(self, *, seed=None, options=None):
        self.doomed = self.doomed or seed == 1
        return super().reset(seed=seed)

    def step(self, action):
        if self.doomed and self.fatal:
            os._exit(1)
        if self.doomed:
            raise RuntimeError("the env broke")
        return super().step(action)


for name, env_class in {"Cue-v0": Cue, "MaskedBandit-v0": MaskedBandit, "Fragile-v0": Fragile}.items():
    gym.register(name, env_class)

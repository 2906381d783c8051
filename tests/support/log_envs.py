"""A small env to take logs of, and reading logs back from a model."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """It shows a random number and the time, and pays the action. An episode terminates at random, or is cut at step 4."""

    def __init__(self, action_space=None, keyed=False):
        self.action_space, self.keyed, box = action_space or spaces.Discrete(3), keyed, spaces.Box(-1, 100, (2,))
        self.observation_space = spaces.Dict(x=box) if keyed else box

    def observe(self):
        observation = np.float32([self.np_random.uniform(40, 60), self.t])
        return {"x": observation} if self.keyed else observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(np.sum(action)), bool(self.np_random.random() < 0.15), self.t == 4, {}


class Noted(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        following, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append((self.observation, action, reward, following, terminated, truncated))
        self.observation = following
        return following, reward, terminated, truncated, info


def logs_of(env, act, n_steps):
    """``pretrain``'s arguments."""
    env = Noted(env)
    env.reset(seed=0)
    while len(env.steps) < n_steps:
        if any(env.step(act(env.observation))[2:4]):
            env.reset()
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*env.steps, strict=True)), strict=True))


def counter_logs(n_steps):
    rng = np.random.default_rng(0)
    return logs_of(Counter(), lambda _: rng.integers(3), n_steps)


def kept_logs(model):
    """Each logged step's observation, action, reward, and next observation unless it terminated."""
    steps = model.replay.logs.everything()
    observations, finals = (
        (batch["x"] if isinstance(batch, dict) else batch).numpy() for batch in (steps.observations, steps.final_observations)
    )
    finals, actions = iter(finals), model.policy.layout.to_env(steps.choices).numpy()
    for row in range(len(steps)):
        following = None if steps.terminated[row] else observations[row + 1] if steps.continues[row] else next(finals)
        yield observations[row], actions[row], steps.rewards[row].item(), following

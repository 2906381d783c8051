"""Envs for the tests of commands."""

import itertools
import os
import signal
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from tests.support.envs import Cue


class ThirdTimeLucky(Cue):
    episodes = 0

    def step(self, action):
        self.episodes += 1
        return self.cues[0], 1.0, True, False, {"is_success": self.episodes % 3 == 0}


class Signalling(CartPoleEnv):
    """Sends its own process the signal in $SEND_SIGNAL at step $AT_STEP. With $SWALLOW it catches what that raises."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if str(self.steps) == os.environ.get("AT_STEP"):
            try:
                signal.raise_signal(getattr(signal, os.environ["SEND_SIGNAL"]))
            except BaseException:
                if "SWALLOW" not in os.environ:
                    raise
        return super().step(action)


class Stuck(Cue):
    """While the file ``hold`` exists, seed 1 waits at step 40, with its process id in ``waiting``. It leaves ``closed``."""

    stuck, steps = False, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and self.np_random_seed == 1 and Path("hold").exists():
            self.stuck = True
            Path("pid").write_text(str(os.getpid()))
            Path("pid").rename("waiting")
            while Path("hold").exists():
                time.sleep(0.05)
        return super().step(action)

    def close(self):
        if self.stuck:
            Path("closed").touch()


gym.register("ThirdTimeLucky-v0", ThirdTimeLucky)
gym.register("Signalling-v0", Signalling, max_episode_steps=50)
gym.register("Stuck-v0", Stuck)


class Long(gym.Env):
    """Pays 1 a step, and shows nothing of the time. Its episodes take the given lengths in turn."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, lengths, render_mode=None):
        self.lengths, self.render_mode = itertools.cycle(lengths), render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = next(self.lengths)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, self.left == 0, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class OneLegal(gym.Env):
    """Five steps, each of which pays 1 for its one legal action. Only the mask tells which that is."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, place):
        self.place = place
        masks = {"action_mask": gym.spaces.MultiBinary(4)} if place == "observation" else {}
        self.observation_space = gym.spaces.Dict({"blank": gym.spaces.Box(0, 1, (1,))} | masks)
        if place == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._next()

    def step(self, action):
        self.time += 1
        reward = float(self.mask[action])
        observation, info = self._next()
        return observation, reward, self.time == 5, False, info

    def _next(self):
        self.mask = np.eye(4, dtype=np.int8)[self.np_random.integers(4)]
        masks = {self.place: {"action_mask": self.mask}}
        return {"blank": np.zeros(1, np.float32)} | masks.get("observation", {}), masks.get("info", {})


gym.register("Long-v0", Long)
gym.register("OneLegal-v0", OneLegal)
gym.register("AnyOptions-v0", lambda **_: Cue())

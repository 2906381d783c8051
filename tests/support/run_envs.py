"""Envs for the tests of commands."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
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

"""A goal env whose every outcome is a plain function of the observation and the action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Ladder(gym.Env):
    """Climbs a rung every two steps, whatever it does. The action has a cost, and one ladder in three breaks at step 5."""

    box = spaces.Box(0, 2000, (2,), np.float32)
    observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
    action_space = spaces.Discrete(3)
    LIMIT = 7

    @staticmethod
    def place(ladder, t):
        return np.array([ladder + 500, t // 2], np.float32)

    @staticmethod
    def own_goal(ladder):
        return np.array([ladder + 500, 1 + ladder % 5], np.float32)

    @staticmethod
    def breaks(ladder, t):
        return ladder % 3 == 0 and t == 5

    def observe(self):
        place, goal = self.place(self.ladder, self.t), self.own_goal(self.ladder)
        return {"observation": np.array([self.ladder, self.t], np.float32), "achieved_goal": place, "desired_goal": goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ladder, self.t = int(self.np_random.integers(1000)), 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        observation, info = self.observe(), {"cost": 0.25 * int(action)}
        goals, broken = (observation["achieved_goal"], observation["desired_goal"]), self.breaks(self.ladder, self.t)
        reward = float(self.compute_reward(*goals, info)) - 5 * broken
        return observation, reward, self.compute_terminated(*goals, info) or broken, self.t == self.LIMIT, info

    def compute_reward(self, achieved, desired, info):
        cost = info["cost"] if isinstance(info, dict) else np.array([entry["cost"] for entry in info])
        return 2.0 * (np.abs(achieved - desired).max(-1) < 0.4) - cost

    def compute_terminated(self, achieved, desired, info):
        return bool(np.abs(achieved - desired).max() < 0.4)


class StepwiseLadder(Ladder):
    """Its ``compute_reward`` takes no batch."""

    def compute_reward(self, achieved, desired, info):
        return 2.0 * self.compute_terminated(achieved, desired, info) - info["cost"]

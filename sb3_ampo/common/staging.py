"""Filling the rollout buffer from envs that spend a step on each reset."""

from typing import Any

import numpy as np

from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.spaces.observations import map_leaves


class Staging:
    """Takes steps as the buffer does, until every env has a full rollout of real ones, and then hands those over.

    An env that fills up early loses its last few steps, about as many as the others spent on resets.
    """

    def __init__(self, buffer: MirrorRolloutBuffer) -> None:
        self.buffer, self.n_real = buffer, np.zeros(buffer.n_envs, int)
        self.steps: list[dict[str, Any]] = []
        self.finals: dict[tuple[int, int], Any] = {}
        self.idle = np.zeros(buffer.n_envs, bool)  # set before each step

    @property
    def full(self) -> bool:
        return bool(self.n_real.min() >= self.buffer.buffer_size)

    def begin_step(self, obs: Any, choices: np.ndarray, legal: Any, episode_starts: Any, memory: Any = None) -> None:
        step = {"obs": obs, "choices": choices, "legal": legal, "episode_starts": episode_starts, "memory": memory}
        self.steps.append({name: map_leaves(np.array, value) for name, value in step.items() if value is not None})
        self.steps[-1]["idle"] = self.idle

    def end_step(self, rewards: np.ndarray) -> None:
        self.steps[-1]["rewards"] = np.array(rewards)
        self.n_real += ~self.idle

    def add_final_observation(self, env_index: int, observation: Any) -> None:
        self.finals[env_index, int(self.n_real[env_index]) - 1] = observation

    def hand_over(self, new_obs: Any, dones: Any) -> tuple[Any, np.ndarray]:
        """Fill the buffer, and give what followed each env's last stored step: the observation, and whether it ended."""
        buffer, envs = self.buffer, np.arange(self.buffer.n_envs)
        staged = map_leaves(lambda *steps: np.stack(steps), *self.steps)
        real = staged.pop("idle").argsort(0, kind="stable")[: buffer.buffer_size]
        rewards = staged.pop("rewards")[real, envs]
        for row, steps in enumerate(real):
            buffer.begin_step(**{"legal": None} | map_leaves(lambda column, steps=steps: column[steps, envs], staged))
            buffer.end_step(rewards[row])
        for (env_index, row), observation in self.finals.items():
            if row < buffer.buffer_size:
                buffer.add_final_observation(env_index, observation, row)
        last = {"obs": new_obs, "episode_starts": dones}
        following = map_leaves(lambda new, old: np.concatenate([old, new[None]])[real[-1] + 1, envs], last, staged)
        return following["obs"], following["episode_starts"]

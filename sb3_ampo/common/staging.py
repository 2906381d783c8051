"""Filling the rollout buffer from envs that spend a step on each reset."""

from typing import Any

import numpy as np

from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.vector_envs import BatchedEnv


class Staging:
    """Takes steps as the buffer does, until every env has a full rollout of real ones, and then hands those over.

    An env that fills up early loses its last few steps, about as many as the others spent on resets. They cannot wait
    for the next rollout, which must come from the next policy.
    """

    def __init__(self, buffer: MirrorRolloutBuffer, env: BatchedEnv) -> None:
        self.buffer, self.env, self.n_real = buffer, env, np.zeros(buffer.n_envs, int)
        self.steps: list[dict[str, Any]] = []
        self.finals: dict[tuple[int, int], Any] = {}
        self.episode_steps = buffer.episode_steps.copy()

    @property
    def full(self) -> bool:
        """An episode's last step counts once its ``done`` has come."""
        return bool((self.n_real - self.env.idle).min() >= self.buffer.buffer_size)

    def begin_step(self, obs: Any, choices: np.ndarray, legal: Any, episode_starts: Any, memory: Any = None) -> None:
        step = {"obs": obs, "choices": choices, "legal": legal, "episode_starts": episode_starts, "memory": memory}
        self.steps.append({name: map_leaves(np.array, value) for name, value in step.items() if value is not None})
        self.steps[-1]["idle"] = self.env.idle.copy()

    def end_step(self, rewards: np.ndarray) -> None:
        step = self.steps[-1]
        step["rewards"] = np.array(rewards)
        self.n_real += ~step["idle"]
        self.episode_steps = np.where(step["episode_starts"], 0, self.episode_steps) + ~step["idle"]

    def add_final_observation(self, env_index: int, observation: Any) -> None:
        step = self.steps[-1]
        if step["idle"][env_index]:  # it has been through the wrappers already, and a frame stack would hold it twice
            observation = map_leaves(lambda leaf: leaf[env_index], step["obs"])
        self.finals[env_index, int(self.n_real[env_index]) - 1] = observation

    def close(self, last_obs: Any, last_dones: np.ndarray, *args: Any) -> None:
        """Fill the buffer, and close it with what followed each env's last stored step."""
        buffer, envs = self.buffer, np.arange(self.buffer.n_envs)
        staged = map_leaves(lambda *steps: np.stack(steps), *self.steps)
        real = np.vstack([staged.pop("idle"), self.env.idle]).argsort(0, kind="stable")
        rewards = staged.pop("rewards")
        for steps in real[: buffer.buffer_size]:
            buffer.begin_step(**{"legal": None} | map_leaves(lambda column, steps=steps: column[steps, envs], staged))
            buffer.end_step(rewards[steps, envs])
        for (env_index, row), observation in self.finals.items():
            if 0 <= row < buffer.buffer_size:
                buffer.add_final_observation(env_index, observation, row)
        last = {"obs": last_obs, "episode_starts": last_dones}
        following = map_leaves(lambda new, old: np.concatenate([old, new[None]])[real[buffer.buffer_size], envs], last, staged)
        buffer.close(following["obs"], following["episode_starts"], *args)
        buffer.episode_steps = self.episode_steps

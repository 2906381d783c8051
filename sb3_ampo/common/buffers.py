"""The one rollout buffer, and the flat transitions that updates read from it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import get_device

from sb3_ampo.common.actions import ActionLayout
from sb3_ampo.common.observations import bytes_per_observation, check_observations, concatenate, leaf_spaces, map_leaves, take

MAX_BUFFER_BYTES = 16 * 2**30
# An update holds about this many bytes for each score of each step: probabilities, targets, weights and so on.
_BYTES_PER_SCORE = 48


@dataclass
class Transitions:
    """Stretches of experience laid end to end, one row for each step."""

    observations: Any
    choices: th.Tensor  # (rows, n_components)
    legal: th.Tensor | None  # (rows, n_components, width)
    rewards: th.Tensor
    terminated: th.Tensor
    continues: th.Tensor  # whether the next row is the next step of the same episode
    episode_steps: th.Tensor  # steps since the episode began
    log_probs: th.Tensor  # under the policy that acted
    # The next observation of each row that neither continues nor terminated: at a time limit or a rollout's end.
    final_observations: Any

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def cut_short(self) -> th.Tensor:
        return ~self.continues & ~self.terminated

    def following(self, values: th.Tensor, final_values: th.Tensor) -> th.Tensor:
        """Each row's next-state value, from the values of ``observations`` and of ``final_observations``."""
        next_values = values.roll(-1) * self.continues
        next_values[self.cut_short] = final_values
        return next_values

    @staticmethod
    def join(parts: Sequence["Transitions"]) -> "Transitions":
        columns = [[getattr(part, column.name) for part in parts] for column in fields(Transitions)]
        joined: list[Any] = [None if column[0] is None else concatenate(column) for column in columns]
        return Transitions(*joined)


def bytes_per_step(observation_space: spaces.Space, layout: ActionLayout) -> int:
    return bytes_per_observation(observation_space) + _BYTES_PER_SCORE * layout.n_components * layout.width + 32


def check_memory(cause: str, n_bytes: int) -> None:
    if n_bytes > MAX_BUFFER_BYTES:
        raise ValueError(f"{cause} needs {n_bytes / 2**30:,.0f} GiB; the limit is {MAX_BUFFER_BYTES // 2**30} GiB")


class MirrorRolloutBuffer(RolloutBuffer):
    """SB3's rollout buffer for any observation space, with masks and the observations that time limits cut off.

    Arrays are (n_steps, n_envs, ...). ``actions`` holds choice indices. ``rewards`` holds no bootstrapped value.
    ``values``, ``log_probs``, ``returns`` and ``advantages`` are filled when the rollout ends.
    """

    observations: Any

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        layout: ActionLayout,
        device: th.device | str = "auto",
        gae_lambda: float = 1.0,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        # SB3's constructor is skipped: it refuses actions of more than one dimension.
        check_memory(
            f"n_steps={buffer_size:,} with {n_envs} envs", buffer_size * n_envs * bytes_per_step(observation_space, layout)
        )
        self.buffer_size, self.n_envs, self.layout = buffer_size, n_envs, layout
        self.observation_space, self.action_space = observation_space, action_space
        self.device, self.gae_lambda, self.gamma = get_device(device), gae_lambda, gamma
        self._episode_steps = np.zeros(n_envs, dtype=np.int64)
        self.reset()

    def reset(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        self.observations = map_leaves(
            lambda leaf: np.zeros(shape + leaf.shape, leaf.dtype), leaf_spaces(self.observation_space)
        )
        self.actions = np.zeros((*shape, self.layout.n_components), dtype=np.int64)
        self.legal: np.ndarray | None = None
        self.rewards, self.episode_starts, self.values, self.log_probs, self.returns, self.advantages = (
            np.zeros(shape, dtype=np.float32) for _ in range(6)
        )
        self._cut_off: dict[tuple[int, int], Any] = {}
        self.pos, self.full = 0, False

    def add_step(
        self, obs: Any, choices: np.ndarray, legal: np.ndarray | None, rewards: np.ndarray, episode_starts: Any
    ) -> None:
        if isinstance(obs, dict):
            for key, stored in self.observations.items():
                stored[self.pos] = obs[key]
        else:
            self.observations[self.pos] = obs
        if legal is not None:
            if self.legal is None:
                self.legal = np.zeros((self.buffer_size, *legal.shape), dtype=bool)
            self.legal[self.pos] = legal
        self.actions[self.pos] = choices
        self.rewards[self.pos] = rewards
        self.episode_starts[self.pos] = episode_starts
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def add_final_observation(self, env_index: int, observation: Any) -> None:
        """Keep the observation after the latest step of an env whose episode did not terminate there."""
        self._cut_off[env_index, self.pos - 1] = map_leaves(np.array, observation)

    def transitions(self, last_obs: Any, last_dones: np.ndarray) -> Transitions:
        """The finished rollout, checked for NaN and infinity. Row ``env * n_steps + step``, as in SB3."""
        for env_index in np.flatnonzero(~last_dones).tolist():
            self.add_final_observation(env_index, map_leaves(lambda leaf, i=env_index: leaf[i], last_obs))
        dones = np.vstack([self.episode_starts[1:] > 0, last_dones])
        terminated, continues = dones.copy(), ~dones
        continues[-1] = False
        for env_index, step in self._cut_off:
            terminated[step, env_index] = False
        finals = [self._cut_off[position] for position in sorted(self._cut_off)]
        transitions = Transitions(
            observations=map_leaves(self.to_rows, self.observations),
            choices=self.to_rows(self.actions),
            legal=None if self.legal is None else self.to_rows(self.legal),
            rewards=self.to_rows(self.rewards),
            terminated=self.to_rows(terminated),
            continues=self.to_rows(continues),
            episode_steps=self.to_rows(self._count_episode_steps()),
            log_probs=self.to_rows(self.log_probs),
            final_observations=map_leaves(self._stack_like, self.observations, *finals),
        )
        check_observations(transitions.observations, self.observation_space)
        check_observations(transitions.final_observations, self.observation_space)
        if not np.isfinite(self.rewards).all():
            raise ValueError("A reward is NaN or infinite")
        return transitions

    def store_estimates(self, values: th.Tensor, returns: th.Tensor, log_probs: th.Tensor) -> None:
        """Fill in what the critic gives after the rollout, from rows in the order of ``transitions``."""
        for stored, rows in ((self.values, values), (self.returns, returns), (self.log_probs, log_probs)):
            stored[:] = rows.reshape(self.n_envs, self.buffer_size).T.cpu().numpy()
        self.advantages = self.returns - self.values

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        """Shuffled minibatches, for callbacks that read the buffer as they would PPO's."""
        arrays = (self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns)
        columns = [map_leaves(self.to_rows, array) for array in arrays]
        order = th.randperm(self.buffer_size * self.n_envs, device=self.device)
        for rows in order.split(batch_size or len(order)):
            yield RolloutBufferSamples(*(take(column, rows) for column in columns))

    def to_rows(self, array: np.ndarray) -> th.Tensor:
        """(n_steps, n_envs, ...) as a tensor (n_envs * n_steps, ...)."""
        return th.as_tensor(array.swapaxes(0, 1).reshape(-1, *array.shape[2:]), device=self.device)

    def _stack_like(self, stored: np.ndarray, *observations: np.ndarray) -> th.Tensor:
        return th.as_tensor(np.array(observations, dtype=stored.dtype).reshape(-1, *stored.shape[2:]), device=self.device)

    def _count_episode_steps(self) -> np.ndarray:
        steps = np.arange(self.buffer_size)[:, None]
        counts = steps - np.maximum.accumulate(np.where(self.episode_starts > 0, steps, -self._episode_steps))
        self._episode_steps = counts[-1] + 1
        return counts

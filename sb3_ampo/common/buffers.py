"""The one rollout buffer."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import get_device

from sb3_ampo.learning.memory import attach_memory
from sb3_ampo.learning.randomness import make_generator, permutation
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.observations import bytes_per_observation, check_observations, leaf_spaces, map_leaves, take

MIN_STEPS_PER_ENV = 16  # of a default rollout
MAX_BUFFER_BYTES = 16 * 2**30
# An update holds about this many bytes for each score of each step: probabilities, targets, weights and so on.
_BYTES_PER_SCORE = 48
_MAX_SCORE_BYTES = 2 * 2**30


def bytes_per_step(observation_space: spaces.Space, layout: ActionLayout, stored: bool = False) -> int:
    """:param stored: whether the step is only kept, and not part of an update"""
    actions = layout.n_scores + 8 * layout.n_components if stored else _BYTES_PER_SCORE * layout.n_scores
    return bytes_per_observation(observation_space) + actions + 32


def check_memory(cause: str, n_bytes: int, limit: int = MAX_BUFFER_BYTES) -> None:
    if n_bytes > limit:
        raise ValueError(f"{cause} needs {n_bytes / 2**30:,.1f} GiB; the limit is {limit // 2**30} GiB")


class _Estimate:
    """An array that is computed when first read, so that the networks run twice only for a callback that looks."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        return self if buffer is None else buffer._read_estimates()[self.name]

    def __set__(self, buffer: Any, array: np.ndarray) -> None:
        buffer._read_estimates()[self.name] = array


class MirrorRolloutBuffer(RolloutBuffer):
    """SB3's rollout buffer for any observation space, with masks and the observations that time limits cut off.

    Arrays are (n_steps, n_envs, ...). ``actions`` holds the layout's choices. ``rewards`` holds no bootstrapped value.
    ``values``, ``log_probs``, ``returns`` and ``advantages`` are there once the rollout has ended.
    """

    observations: Any
    values: Any = _Estimate()
    log_probs: Any = _Estimate()
    returns: Any = _Estimate()
    advantages: Any = _Estimate()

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
        cause = f"An update of {layout.n_scores:,} action scores at n_steps={buffer_size:,} with {n_envs} envs"
        check_memory(cause, buffer_size * n_envs * _BYTES_PER_SCORE * layout.n_scores, _MAX_SCORE_BYTES)
        self.buffer_size, self.n_envs, self.layout = buffer_size, n_envs, layout
        self.observation_space, self.action_space = observation_space, action_space
        self.device, self.gae_lambda, self.gamma = get_device(device), gae_lambda, gamma
        self.episode_steps = np.zeros(n_envs, dtype=np.int64)  # how far each env is into its episode
        self.rng = make_generator(0)
        self._first_choice = layout.first_choice.cpu().numpy()
        self.reset()

    def reset(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        self.observations = map_leaves(
            lambda leaf: np.zeros(shape + leaf.shape, leaf.dtype), leaf_spaces(self.observation_space)
        )
        self.actions = np.zeros((*shape, self.layout.n_components), np.float32 if self.layout.continuous else np.int64)
        self.legal: np.ndarray | None = None
        self.memory: np.ndarray | None = None
        self.rewards, self.episode_starts = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._estimates = {name: np.zeros(shape, np.float32) for name in (*Estimates._fields, "advantages")}
        self._estimator: Callable[[Transitions], Estimates] | None = None
        self._estimated_rewards: np.ndarray | None = None  # set while the estimates are still to be computed
        self._as_computed: dict[str, np.ndarray] | None = None
        self._cut_off: dict[tuple[int, int], Any] = {}
        self.pos, self.full = 0, False

    def add(
        self, obs: Any, action: np.ndarray, reward: np.ndarray, episode_start: Any, value: th.Tensor, log_prob: th.Tensor
    ) -> None:
        """SB3's form of ``add_step``, with actions as the env takes them."""
        self.values[self.pos], self.log_probs[self.pos] = value.ravel().numpy(force=True), log_prob.ravel().numpy(force=True)
        choices = self.layout.to_choices(action)
        self.add_step(obs, choices.cpu().numpy(), None, reward, episode_start)

    def add_step(
        self, obs: Any, choices: np.ndarray, legal: np.ndarray | None, rewards: np.ndarray, episode_starts: Any
    ) -> None:
        self.begin_step(obs, choices, legal, episode_starts)
        self.end_step(rewards)

    def begin_step(self, obs: Any, choices: np.ndarray, legal: Any, episode_starts: Any, memory: Any = None) -> None:
        """Store what the agent saw and chose, before the env steps and perhaps writes into the same arrays.

        :param memory: a recurrent policy's states before and after the step, (n_envs, 2, ...)
        """
        if isinstance(obs, dict):
            self.observations = {key: self._store(stored, obs[key]) for key, stored in self.observations.items()}
        else:
            self.observations = self._store(self.observations, obs)
        if legal is not None:
            self.legal = self._store(self.legal, legal)
        if memory is not None:
            self.memory = self._store(self.memory, memory)
        self.actions[self.pos] = choices - self._first_choice if self.layout.packed else choices
        self.episode_starts[self.pos] = episode_starts

    def _store(self, stored: np.ndarray | None, step: np.ndarray) -> np.ndarray:
        if stored is None:
            stored = np.zeros((self.buffer_size, *step.shape), step.dtype)
        elif step.dtype != stored.dtype:  # a wrapper such as VecNormalize may hand out floats where the space says bytes
            stored = stored.astype(np.result_type(stored, step), copy=False)
        stored[self.pos] = step
        return stored

    def end_step(self, rewards: np.ndarray) -> None:
        self.rewards[self.pos] = rewards
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def add_final_observation(self, env_index: int, observation: Any, step: int | None = None) -> None:
        """Keep the observation after a step, by default the latest, at which a time limit ended the episode."""
        self._cut_off[env_index, self.pos - 1 if step is None else step] = map_leaves(np.array, observation)

    def close(
        self,
        last_obs: Any,
        last_dones: np.ndarray,
        estimator: Callable[[Transitions], Estimates] | None,
    ) -> None:
        """End the rollout. ``estimator`` runs if the estimates are read before the update."""
        self._last_obs, self._last_dones = map_leaves(np.array, last_obs), last_dones.copy()
        self._estimator = estimator
        steps = np.arange(self.buffer_size)[:, None]
        self._step_counts = steps - np.maximum.accumulate(np.where(self.episode_starts > 0, steps, -self.episode_steps))
        self.episode_steps = self._step_counts[-1] + 1
        self.compute_returns_and_advantage()

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Renew the estimates from ``rewards``. The buffer knows the last observations, so it needs neither argument."""
        self._estimated_rewards, self._as_computed = self.rewards.copy(), None

    def rollout(self) -> Transitions:
        """The closed rollout as it now stands, checked for NaN and infinity. Row ``env * n_steps + step``, as in SB3."""
        dones = np.vstack([self.episode_starts[1:] > 0, self._last_dones])
        terminated, continues = dones.copy(), ~dones
        continues[-1] = False
        for env_index, step in self._cut_off:
            terminated[step, env_index] = False
        transitions = Transitions(
            observations=map_leaves(self.to_rows, self.observations),
            choices=self.to_rows(self.actions + self._first_choice if self.layout.packed else self.actions),
            legal=None if self.legal is None else self.to_rows(self.legal),
            rewards=self.to_rows(self.rewards),
            terminated=self.to_rows(terminated),
            continues=self.to_rows(continues),
            episode_steps=self.to_rows(self._step_counts),
            log_probs=th.zeros(dones.size, device=self.device),
            final_observations=self._final_observations(),
        )
        check_observations(transitions.observations, self.observation_space)
        check_observations(transitions.final_observations, self.observation_space)
        if not np.isfinite(self.rewards).all():
            raise ValueError("A reward is NaN or infinite")
        if self.memory is None:
            return transitions
        before, after = (self.to_rows(self.memory[:, :, side]) for side in (0, 1))
        return attach_memory(transitions, before, after)

    def _final_observations(self) -> Any:
        """Those at time limits and those at the rollout's end, in the order of their rows."""
        running = np.flatnonzero(~self._last_dones)
        rows = [env * self.buffer_size + step for env, step in self._cut_off]
        order = np.concatenate([rows, (running + 1) * self.buffer_size - 1]).argsort()

        def gather(stored: np.ndarray, last: np.ndarray, *cut_off: np.ndarray) -> th.Tensor:
            parts = [np.reshape(part, (-1, *stored.shape[2:])).astype(stored.dtype) for part in (cut_off, last[running])]
            return th.as_tensor(np.concatenate(parts)[order], device=self.device)

        return map_leaves(gather, self.observations, self._last_obs, *self._cut_off.values())

    def _read_estimates(self) -> dict[str, np.ndarray]:
        if self._estimated_rewards is not None and self._estimator is not None:
            rollout = replace(self.rollout(), rewards=self.to_rows(self._estimated_rewards))
            self.store_estimates(*self._estimator(rollout))
            self._as_computed = {name: array.copy() for name, array in self._estimates.items()}
        return self._estimates

    def store_estimates(self, values: th.Tensor, returns: th.Tensor, log_probs: th.Tensor) -> None:
        """Fill in what the critic gives after the rollout, from rows in the order of ``rollout``."""
        self._estimated_rewards = self._as_computed = None
        for name, rows in Estimates(values, returns, log_probs)._asdict().items():
            self._estimates[name] = rows.reshape(self.n_envs, self.buffer_size).T.cpu().numpy().copy()
        self._estimates["advantages"] = self._estimates["returns"] - self._estimates["values"]

    def settle(self, estimates: Estimates) -> th.Tensor:
        """Store an update's estimates, and give the returns to learn from: a callback's, if it edited them."""
        if (computed := self._as_computed) is not None:
            if (self.returns != computed["returns"]).any():
                estimates = estimates._replace(returns=self.to_rows(self.returns))
            elif (self.advantages != computed["advantages"]).any():
                estimates = estimates._replace(returns=self.to_rows(self.advantages + computed["values"]))
        self.store_estimates(*estimates)
        return estimates.returns

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        """Shuffled minibatches, for callbacks that read the buffer as they would PPO's."""
        order = permutation(self.buffer_size * self.n_envs, self.rng, self.device)
        yield from self._samples(order.split(batch_size or len(order)))

    def sample(self, batch_size: int, env: Any = None) -> RolloutBufferSamples:
        """Rows drawn with replacement from the steps so far."""
        rows = self.rng.integers(self.n_envs, size=batch_size) * self.buffer_size + self.rng.integers(
            self.pos, size=batch_size
        )
        return next(self._samples([th.as_tensor(rows, device=self.device)]))

    def _samples(self, batches: Any) -> Generator[RolloutBufferSamples, None, None]:
        arrays = (self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns)
        columns = [map_leaves(self.to_rows, array) for array in arrays]
        for rows in batches:
            yield RolloutBufferSamples(*(take(column, rows) for column in columns))

    def to_rows(self, array: np.ndarray) -> th.Tensor:
        """(n_steps, n_envs, ...) as a new tensor (n_envs * n_steps, ...)."""
        return th.as_tensor(array.swapaxes(0, 1).copy().reshape(-1, *array.shape[2:]), device=self.device)

"""What differs between the libraries that batch envs: where the spaces are, the form of infos, and how to reset."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.spaces.members import Members, ask_workers, has_rows
from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.structure import COMPOSITE, by_path, named_leaves, nest

Infos = list[dict[str, Any]]

# Gymnasium's wrappers clear these totals for all members when only some are reset.
_RUNNING_TOTALS = ("episode_returns", "episode_lengths", "episode_start_times", "accumulated_reward")


class Batch:
    """A Gymnasium vector env, with flat NumPy observations and one info for each member."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size, self.observation_space, self.action_space = self._describe()
        self.members = Members(env, self.size)
        self.mode = self._autoreset_mode()
        self._paths = named_leaves(self.observation_space) if isinstance(self.observation_space, COMPOSITE) else None
        self._device: th.device | None = None  # of an env that speaks in tensors
        self._actions: Any = None

    def _describe(self) -> tuple[int, Any, Any]:
        return self.env.num_envs, self.env.single_observation_space, self.env.single_action_space

    def _autoreset_mode(self) -> AutoresetMode:
        """Envs of one class may share their ``metadata``, so it counts only where it is a wrapper's or all there is."""
        core = self.members.core
        outer, inner = (env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) for env in (self.env, core))
        return AutoresetMode(getattr(core, "autoreset_mode", inner) if outer == inner else outer)

    @property
    def resets_late(self) -> bool:
        """Wrappers keep their own account of which members have ended, so under them those are left to reset themselves."""
        return self.mode is AutoresetMode.NEXT_STEP and (bool(self.members.wrappers) or not self.members.separate)

    @property
    def _keeps_pending_resets(self) -> bool:
        """Without shared memory, a worker whose episode ended spends its next step on a reset even after ``reset``."""
        core = self.members.core
        return self.mode is AutoresetMode.NEXT_STEP and isinstance(core, AsyncVectorEnv) and not core.shared_memory

    def reset(self, seed: int | None, options: dict[str, Any] | None, ended: np.ndarray) -> tuple[Any, Infos]:
        """Reset all members. :param ended: those that were about to reset themselves"""
        if self._keeps_pending_resets:
            ask_workers(self.members.core, np.flatnonzero(ended).tolist(), "step", None)
        observations, infos = self.env.reset(seed=seed, options=options)
        leaf = next(iter(by_path(observations, self._paths or [""]).values()))
        self._device = leaf.device if isinstance(leaf, th.Tensor) else None
        return self.read(observations), self._split(infos)

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos]:
        space, self._actions = self.action_space, actions
        batched = _stack(space, actions) if isinstance(space, COMPOSITE) else actions
        if self._device is not None:
            leaves = by_path(batched, named_leaves(space)).values()
            batched = nest(space, (th.as_tensor(leaf, device=self._device) for leaf in leaves))
        observations, rewards, terminated, truncated, infos = self.env.step(batched)
        if self.mode is AutoresetMode.SAME_STEP:
            self._begin_statistics()
        return self.read(observations), _copy(rewards), _copy(terminated), _copy(truncated), self._split(infos)

    def _begin_statistics(self) -> None:
        """Gymnasium 1.2.0's wrapper would take the step after an episode's end for a reset, and leave its reward out."""
        for wrapper in self.members.wrappers:
            if isinstance(wrapper, RecordEpisodeStatistics) and (ended := wrapper.prev_dones).any():
                wrapper.episode_returns[ended] = wrapper.episode_lengths[ended] = 0
                wrapper.episode_start_times[ended], wrapper.prev_dones = time.perf_counter(), np.zeros_like(ended)

    def take_ending(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Take the last observation and info out of the info of a member that was reset in the same step."""
        statistics = {"episode": info.pop("episode")} if "episode" in info else {}  # a vector wrapper's
        return self.read(info.pop("final_obs")), info.pop("final_info", {}) | statistics

    def restart(self, ended: np.ndarray) -> tuple[Any, Infos]:
        """The first observations and infos of the members that ended. If the batch resets late, all must have."""
        indices = np.flatnonzero(ended).tolist()
        if self.resets_late:
            observations, *_, infos = self.step(self._actions)
            return observations, infos
        if self._keeps_pending_resets:
            steps = ask_workers(self.members.core, indices, "step", None)
            return self.read(_stack(self.observation_space, [step[0] for step in steps])), [step[-1] for step in steps]
        states = [vars(wrapper) for wrapper in self.members.wrappers]
        totals = [(state, name, state[name][~ended]) for state in states for name in _RUNNING_TOTALS if name in state]
        observations, batch_infos = self.env.reset(options={"reset_mask": ended.copy()})
        for state, name, values in totals:
            state[name][~ended] = values
        infos = self._split(batch_infos)
        return map_leaves(lambda leaf: leaf[ended], self.read(observations)), [infos[index] for index in indices]

    def frames(self) -> list[Any]:
        return [_copy(frame) for frame in self.env.render()]

    def read(self, observations: Any) -> Any:
        return map_leaves(_copy, observations if self._paths is None else by_path(observations, self._paths))

    def _split(self, batch: Any, size: int | None = None) -> Infos:
        """A dict of arrays, where ``_key`` says which members have ``key``, as a dict for each member."""
        if not isinstance(batch, Mapping):
            return [dict(info) for info in batch]
        infos: Infos = [{} for _ in range(size or self.size)]
        for key, column in batch.items():
            if isinstance(key, str) and key.startswith("_") and key[1:] in batch:
                continue
            values = self._split(column, size) if isinstance(column, Mapping) else column
            values = _copy(values) if isinstance(values, th.Tensor) else values
            by_member = has_rows(values, len(infos))
            for index in np.flatnonzero(_copy(batch[f"_{key}"])) if f"_{key}" in batch else range(len(infos)):
                infos[index][key] = values[index] if by_member else values
        return infos


class Pool(Batch):
    """An EnvPool: it resets members by their ids, and takes neither seeds nor options."""

    resets_late = False

    def _describe(self) -> tuple[int, Any, Any]:
        if getattr(self.env, "is_async", False):
            raise ValueError("An EnvPool must be synchronous: leave batch_size equal to num_envs")
        return len(self.env.all_env_ids), self.env.observation_space, self.env.action_space

    def _autoreset_mode(self) -> AutoresetMode:
        return AutoresetMode.NEXT_STEP

    def reset(self, seed: int | None, options: dict[str, Any] | None, ended: np.ndarray) -> tuple[Any, Infos]:
        if options:
            raise ValueError(f"An EnvPool takes no options at a reset; got {options}")
        observations, infos = self.env.reset()
        return self.read(observations), self._split(infos)

    def restart(self, ended: np.ndarray) -> tuple[Any, Infos]:
        observations, infos = self.env.reset(np.flatnonzero(ended).astype(np.int32))
        return self.read(observations), self._split(infos, int(ended.sum()))


class SuperSuit(Batch):
    """SuperSuit's envs show one member's spaces, and reset a game in the step that ends it."""

    def _describe(self) -> tuple[int, Any, Any]:
        return self.env.num_envs, self.env.observation_space, self.env.action_space

    def _autoreset_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def take_ending(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The reset's info has been merged into the step's. An agent that leaves a running game has no last observation."""
        last = info.pop("terminal_observation", None)
        return None if last is None else self.read(last), dict(info)

    def frames(self) -> list[Any]:
        return [self.env.render()]

    def _split(self, batch: Any, size: int | None = None) -> Infos:
        if isinstance(batch[0], list):  # at a reset, each process lists the infos that are not empty, with their places
            starts = self.members.core.idx_starts
            found = {start + place: info for start, listed in zip(starts, batch, strict=False) for place, info in listed}
            batch = [found.get(index, {}) for index in range(self.size)]
        return super()._split(batch)


def is_batched_env(env: Any) -> bool:
    return isinstance(env, VectorEnv) or _is_pool(env) or (isinstance(env, VecEnv) and _is_from_supersuit(env))


def open_batch(env: Any) -> Batch:
    if not is_batched_env(env):
        raise TypeError(f"BatchedEnv takes a Gymnasium vector env, an EnvPool or an env of SuperSuit's; got {env!r}")
    if isinstance(env, VecEnv):  # SuperSuit's own adapter loses time limits, seeds and the infos of resets
        env = vars(env)["venv"]
    if _is_pool(env):
        return Pool(env)
    return SuperSuit(env) if _is_from_supersuit(env.unwrapped) else Batch(env)


def _is_pool(env: Any) -> bool:
    return not isinstance(env, VecEnv) and all(hasattr(env, name) for name in ("send", "recv", "all_env_ids"))


def _is_from_supersuit(env: Any) -> bool:
    return any(base.__module__.startswith("supersuit.") for base in type(env).__mro__)


def _stack(space: Any, values: Any) -> Any:
    blank: Any = create_empty_array(space, len(values))
    return concatenate(space, values, blank)


def _copy(values: Any) -> np.ndarray:
    """As an array of our own: a batched env may write into its own again."""
    return np.array(values.numpy(force=True) if isinstance(values, th.Tensor) else values)

"""Gymnasium's vector envs and EnvPool's pools, as SB3 VecEnvs."""

import time
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.structure import COMPOSITE, by_path, flat_space, named_leaves


def is_batched_env(env: Any) -> bool:
    return isinstance(env, VectorEnv) or _is_pool(env)


def _is_pool(env: Any) -> bool:
    return not isinstance(env, VecEnv) and all(hasattr(env, name) for name in ("send", "recv", "all_env_ids"))


class BatchedEnv(VecEnv):
    """Steps a batched env with no loop over its members, and keeps episode statistics as ``Monitor`` does.

    An env that ends is reset in the same step, as SB3 expects, wherever the batch can reset a part of itself. Where it
    cannot, ``resets_late`` is true: the step after an end is no transition, and ``idle`` marks those envs beforehand.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.pool = env, _is_pool(env)
        self.num_envs = len(env.all_env_ids) if self.pool else env.num_envs
        if self.pool and getattr(env, "is_async", False):
            raise ValueError("An EnvPool must be synchronous: leave batch_size equal to num_envs")
        mode = AutoresetMode.NEXT_STEP if self.pool else env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(mode)
        # Wrappers keep their own account of which envs have ended, so those are left to reset themselves.
        partial_resets = self.pool or isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.resets_late = self.mode is AutoresetMode.NEXT_STEP and not partial_resets
        space = env.observation_space if self.pool else env.single_observation_space
        self._paths = named_leaves(space) if isinstance(space, COMPOSITE) else None
        super().__init__(self.num_envs, flat_space(space), env.action_space if self.pool else env.single_action_space)
        self.idle = np.zeros(self.num_envs, bool)
        self._returns, self._lengths, self._start = np.zeros(self.num_envs), np.zeros(self.num_envs, int), time.time()

    def reset(self) -> Any:
        arguments = {} if self.pool else {"seed": self._seeds[0], "options": self._options[0] or None}
        observations, infos = self.env.reset(**arguments)
        self._reset_seeds()
        self._reset_options()
        self.idle, self.reset_infos = np.zeros(self.num_envs, bool), self._split(infos)
        self._returns[:], self._lengths[:] = 0, 0
        return self._read(observations)

    def step_async(self, actions: np.ndarray) -> None:
        space = self.action_space
        self._actions: Any = actions
        if isinstance(space, COMPOSITE):
            blank: Any = create_empty_array(space, self.num_envs)
            self._actions = concatenate(space, actions, blank)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, batch_infos = self.env.step(self._actions)
        observations, infos, real = self._read(observations), self._split(batch_infos), ~self.idle
        rewards, dones = np.where(real, rewards, 0), np.logical_or(terminated, truncated) & real
        self._returns += rewards
        self._lengths += real
        ended = np.flatnonzero(dones)
        for index in ended.tolist():
            infos[index] = self._last_info(index, infos[index], observations) | {"TimeLimit.truncated": not terminated[index]}
        self._returns[ended], self._lengths[ended] = 0, 0
        if self.resets_late:
            self.idle = dones.copy()
            for index in np.flatnonzero(dones | ~real).tolist():
                self.reset_infos[index] = infos[index]
        elif self.mode is not AutoresetMode.SAME_STEP and len(ended):
            self._restart(dones, observations)
        return observations, rewards.astype(np.float32), dones, infos

    def _last_info(self, index: int, info: dict[str, Any], observations: Any) -> dict[str, Any]:
        if self.mode is AutoresetMode.SAME_STEP:
            last, info, self.reset_infos[index] = self._read(info.pop("final_obs")), info.pop("final_info", {}), info
        else:
            last = map_leaves(lambda leaf: np.array(leaf[index]), observations)
        episode = {"r": self._returns[index].item(), "l": self._lengths[index].item(), "t": time.time() - self._start}
        return info | {"terminal_observation": last, "episode": episode}

    def _restart(self, dones: np.ndarray, observations: Any) -> None:
        """Reset the envs that ended, and write their first observations over their last."""
        ended = np.flatnonzero(dones)
        fresh, batch_infos = (
            self.env.reset(ended.astype(np.int32)) if self.pool else self.env.reset(options={"reset_mask": dones})
        )
        rows, infos = np.arange(len(ended)) if self.pool else ended, self._split(batch_infos)
        map_leaves(lambda leaf, new: leaf.__setitem__(ended, new[rows]), observations, self._read(fresh))
        for index, row in zip(ended, rows, strict=True):
            self.reset_infos[index] = infos[row]

    def _read(self, observations: Any) -> Any:
        """As arrays of our own: a batched env may write into its own again."""
        return map_leaves(np.array, observations if self._paths is None else by_path(observations, self._paths))

    def _split(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        """A dict of arrays, where ``_key`` says which envs have ``key``, as a dict for each env."""
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for key, column in batch.items():
            if not (isinstance(key, str) and key.startswith("_") and key[1:] in batch) and key != "episode":
                values = self._split(column) if isinstance(column, dict) else column
                for index in (
                    np.flatnonzero(batch[f"_{key}"]) if f"_{key}" in batch else range(min(len(values), self.num_envs))
                ):
                    infos[index][key] = values[index]
        return infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        inner = getattr(self.env, "unwrapped", self.env)
        if attr_name == "render_mode":
            return [getattr(inner, attr_name, None) for _ in self._get_indices(indices)]
        values = inner.get_attr(attr_name) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        return [getattr(inner, attr_name) if values is None else values[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        inner = getattr(self.env, "unwrapped", self.env)
        return all(inner.call("has_wrapper_attr", attr_name)) if hasattr(inner, "call") else hasattr(inner, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._refuse_part(indices)
        inner = getattr(self.env, "unwrapped", self.env)
        getattr(inner, "set_attr", inner.__setattr__)(attr_name, [value] * self.num_envs if hasattr(inner, "call") else value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._refuse_part(indices)
        inner = getattr(self.env, "unwrapped", self.env)
        if hasattr(inner, "call"):
            return list(inner.call(method_name, *args, **kwargs))
        return list(getattr(inner, method_name)(*args, **kwargs))  # a natively batched env answers for all at once

    def _refuse_part(self, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise ValueError("A batched env can only be changed or called as a whole: leave indices out")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def close(self) -> None:
        self.env.close()


def idle_envs(env: VecEnv) -> "BatchedEnv | None":
    """The adapter inside ``env``, if some of its steps are no transitions."""
    while not isinstance(env, BatchedEnv) and hasattr(env, "__dict__") and "venv" in vars(env):
        env = vars(env)["venv"]
    return env if isinstance(env, BatchedEnv) and env.resets_late else None

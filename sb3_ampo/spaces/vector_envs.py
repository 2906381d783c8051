"""Gymnasium's vector envs, EnvPool's pools and SuperSuit's envs, as SB3 VecEnvs."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_ampo.spaces.batches import Infos, open_batch
from sb3_ampo.spaces.idle_steps import IdleStepEraser
from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.structure import flat_space


class BatchedEnv(VecEnv):
    """Steps a batched env with no loop over its members, and gives episode statistics as ``Monitor`` does.

    SB3 expects ``done`` to come with the next episode's first observation. Where a batch cannot reset a part of itself,
    ``resets_late`` is true, and ``done`` waits one step for that observation. The member ignores its action in that
    step and earns nothing. ``idle`` marks such members beforehand.
    """

    def __init__(self, env: Any) -> None:
        self._batch = batch = open_batch(env)
        self.env, self.resets_late = batch.env, batch.resets_late
        super().__init__(batch.size, flat_space(batch.observation_space), batch.action_space)
        self.metadata = {**getattr(self.env, "metadata", {}), **self.metadata}
        self.idle = np.zeros(self.num_envs, bool)
        self._waiting: dict[int, dict[str, Any]] = {}  # the idle members' last infos
        self._eraser: IdleStepEraser | None = None
        self._returns, self._lengths, self._start = np.zeros(self.num_envs), np.zeros(self.num_envs, int), time.time()
        # A monitor inside may join several of the episodes that we see, as the lives of an Atari game.
        recorded = self.has_attr("_stats_key") and self.get_attr("_stats_key")[0] == "episode"
        self._monitored = recorded or self.has_attr("get_episode_rewards")

    def reset(self) -> Any:
        if len({repr(options) for options in self._options}) > 1:
            raise ValueError("A batched env takes the same reset options for all members: give set_options one dict")
        observations, self.reset_infos = self._batch.reset(self._seeds[0], self._options[0] or None, self.idle)
        self._reset_seeds()
        self._reset_options()
        self.idle, self._waiting = np.zeros(self.num_envs, bool), {}
        self._eraser = IdleStepEraser(self) if self.resets_late else None
        self._returns[:], self._lengths[:] = 0, 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self._batch.step(self._actions)
        real = ~self.idle
        rewards, ended = np.where(real, rewards, 0), np.logical_or(terminated, truncated) & real
        self._returns += rewards
        self._lengths += real
        endings = {
            index: self._ending(index, infos[index], observations) | {"TimeLimit.truncated": not terminated[index]}
            for index in np.flatnonzero(ended).tolist()
        }
        self._returns[ended], self._lengths[ended] = 0, 0
        for info in filter(None, infos):
            info.pop("episode", None)  # it belongs to the ending alone
        waits = self.resets_late and not ended.all()
        if self._eraser is not None:
            self._eraser.erase(self.idle, ended & waits)
        if waits:
            (dones, self.idle), (endings, self._waiting) = (self.idle, ended), (self._waiting, endings)
        else:
            dones = ended
            if endings and self._batch.mode is not AutoresetMode.SAME_STEP:
                self._restart(ended, observations, infos)
        for index, ending in endings.items():
            self.reset_infos[index], infos[index] = infos[index], ending
        return observations, rewards.astype(np.float32), dones, infos

    def _ending(self, index: int, info: dict[str, Any], observations: Any) -> dict[str, Any]:
        """The info that goes with ``done``."""
        last, info = self._batch.take_ending(info) if self._batch.mode is AutoresetMode.SAME_STEP else (None, dict(info))
        info["terminal_observation"] = map_leaves(lambda leaf: np.array(leaf[index]), observations) if last is None else last
        episode = info.pop("episode", None)
        if isinstance(episode, Mapping) and episode.keys() >= {"r", "l"}:
            info["episode"] = {**episode, "r": float(episode["r"]), "l": int(episode["l"])}
        elif not self._monitored:
            elapsed = time.time() - self._start
            info["episode"] = {"r": self._returns[index].item(), "l": self._lengths[index].item(), "t": elapsed}
        return info

    def _restart(self, ended: np.ndarray, observations: Any, infos: Infos) -> None:
        """Reset the members that ended, and write their first observations and infos over their last."""
        first_observations, first_infos = self._batch.restart(ended)
        map_leaves(lambda leaf, first: leaf.__setitem__(ended, first), observations, first_observations)
        for index, info in zip(np.flatnonzero(ended), first_infos, strict=True):
            infos[index] = info

    def get_images(self) -> list[Any]:
        return self._batch.frames()

    def has_attr(self, attr_name: str) -> bool:
        return self._batch.members.has(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":  # a vector wrapper may change it, and a pool may lack it
            return [getattr(self.env, attr_name, None) for _ in self._chosen(indices)]
        return self._batch.members.get(attr_name, self._chosen(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._batch.members.set(attr_name, value, self._chosen(indices))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._batch.members.call(method_name, self._chosen(indices), args, kwargs)

    def _chosen(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def close(self) -> None:
        self.env.close()


def has_attr(env: VecEnv, name: str) -> bool:
    try:
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False  # adapters around other libraries' pools leave this part of a VecEnv out


def idle_envs(env: VecEnv) -> BatchedEnv | None:
    """The adapter inside ``env``, if some of its steps are no transitions."""
    core = layers(env)[-1]
    return core if isinstance(core, BatchedEnv) and core.resets_late else None


def layers(env: VecEnv) -> list[Any]:
    """``env`` and the VecEnvs inside it, from the outermost in."""
    inner = vars(env).get("venv")
    return [env, *layers(inner)] if isinstance(inner, VecEnv) else [env]

"""The one collection loop."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.acting import actor_class
from sb3_ampo.common.staging import Staging
from sb3_ampo.learning.rescaling import Rescaling
from sb3_ampo.parsing import flag
from sb3_ampo.spaces.masks import InfoMasks, MaskSource, ObservationMasks, find_masks, mark_newest_mask
from sb3_ampo.spaces.vector_envs import idle_envs

# With this many envs, only the infos of those that ended are read.
_MANY_ENVS = 32


class Collector:
    """Collects with masks, and without running the critic at every step."""

    def __init__(self) -> None:
        self.use_masking: bool | None = None
        self.last_infos: list[dict[str, Any]] | None = None  # of the last step, if there was one since the reset
        self.recorder: Any = None  # of the latest rollout, for hindsight goals
        self.rescaling: Rescaling | None = None  # likewise, under a wrapper that normalises

    def collect(self, model: Any, env: VecEnv, callback: BaseCallback, rollout_buffer: Any) -> bool:
        """Fill the buffer. Callbacks read this method's locals by name, so those are SB3's."""
        rollout_buffer.reset()
        callback.on_rollout_start()
        if rollout_buffer is model.rollout_buffer:
            rollout_buffer = model._renew_buffer()
        n_rollout_steps = rollout_buffer.buffer_size
        model.policy.set_training_mode(False)
        masks, late, on_cpu = self._mask_source(model, env), idle_envs(env), model.device.type == "cpu"
        actor = actor_class(model.policy)(
            model.policy, n_rollout_steps, env.num_envs, model.first_action == "uniform", model.rng
        )
        actor.recall(model._last_memory)
        store = rollout_buffer if late is None else Staging(rollout_buffer, late)
        new_obs: Any = model._last_obs
        n_steps, idle, self.rescaling = 0, None, Rescaling.of(env)
        while not store.full:
            obs, episode_starts = new_obs, model._last_episode_starts
            obs_tensor = th.from_numpy(obs) if on_cpu and isinstance(obs, np.ndarray) else obs_as_tensor(obs, model.device)
            if late is not None:
                idle = late.idle
            action_masks = masks.raw(obs, self.last_infos, episode_starts)
            legal = masks.legal(action_masks, idle)
            if legal is not None and not n_steps:
                model.policy.trained_with_masks.fill_(True)
            seen = obs if self.rescaling is None else self.rescaling.for_acting(obs)
            choices, actions = actor.act(seen, legal, episode_starts)
            store.begin_step(obs, choices, legal, episode_starts, actor.memory)
            clipped_actions = actions
            new_obs, rewards, dones, infos = env.step(actions)
            model.num_timesteps += env.num_envs if idle is None else int((~idle).sum())
            if self.rescaling is not None:
                self.rescaling.record(rewards, idle)
            if self.recorder is not None:
                self.recorder.record(episode_starts, idle, new_obs, rewards, infos)

            callback.update_locals(locals() | {"self": model})
            keep_going = callback.on_step()
            # Also when a callback stops the run: the env has moved on, and the next `learn` starts from here.
            model._last_obs, self.last_infos, model._last_memory = new_obs, infos, actor.state
            model._last_episode_starts = np.array(dones, dtype=bool)
            if not keep_going:
                return False
            store.end_step(rewards)
            self._read_infos(model, infos, dones, store)
            n_steps += 1

        store.close(new_obs, model._last_episode_starts, model._estimate)
        callback.update_locals(locals() | {"self": model})
        callback.on_rollout_end()
        return True

    def _read_infos(self, model: Any, infos: Any, dones: np.ndarray, store: Any) -> None:
        """Keep the episodes' statistics, and the observations that time limits cut off."""
        ended = dones.nonzero()[0].tolist()
        if len(infos) < _MANY_ENVS:
            model._update_info_buffer(infos, dones)
        else:
            model._update_info_buffer([infos[index] for index in ended], dones[ended])
        for index in ended:
            if infos[index].get("TimeLimit.truncated") and infos[index].get("terminal_observation") is not None:
                store.add_final_observation(index, infos[index]["terminal_observation"])

    def choose_masking(self, model: Any, use_masking: bool | None, resets_env: bool) -> None:
        if model.env is None:
            raise ValueError("learn() needs an env: pass env= to load(), or call set_env()")
        self.use_masking = None if use_masking is None else flag("use_masking", use_masking)
        if self._find_masks(model, model.env) is InfoMasks and self.last_infos is None:
            model._last_obs = None  # infos are not saved with a model, so the masks are only known after a reset
        if resets_env or model._last_obs is None:
            self.last_infos = model._last_memory = None

    def _find_masks(self, model: Any, env: VecEnv) -> type[MaskSource]:
        return find_masks(env, model.policy.layout, self.use_masking, bool(model.policy.trained_with_masks))

    def _mask_source(self, model: Any, env: VecEnv) -> MaskSource:
        source = self._find_masks(model, env)
        model.policy.reads_observation_masks = source is ObservationMasks
        if source is ObservationMasks:  # a loaded model's spaces are not the env's
            for space in (model.observation_space, model.policy.observation_space):
                mark_newest_mask(space, env)
        return source(env, numpy_twin(model.policy.layout), strict=bool(self.use_masking))

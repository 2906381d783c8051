"""Following the wrappers that normalise by running statistics, under which each step comes in units of its own."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ampo.learning.memory import without_memory
from sb3_ampo.learning.replay import Replay
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.idle_steps import real_steps
from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.preprocessing import moments_of, passed_on
from sb3_ampo.spaces.vector_envs import has_attr

_REWARDS = None  # their key, beside those of the observation
_GYMNASIUMS_EPSILON = 1e-8
# Envs with statistics of their own differ at first by chance, so they share the mean units. A difference that lasts may be
# real, and `predict` will meet it. So the sharing halves with each so many steps of an env.
_POOLED_STEPS = 10_000


def _keys_under_vec_normalize(env: VecEnv, normalizer: VecNormalize) -> list[str | None]:
    observations, rewards = passed_on(env, normalizer) if normalizer.training else (False, False)
    keys = moments_of(normalizer) if observations and normalizer.norm_obs else ()
    return [*keys, _REWARDS] if rewards and normalizer.norm_reward else [*keys]


def _keys_under_gymnasium(env: VecEnv) -> list[str | None]:
    """For ``NormalizeObservation`` and ``NormalizeReward``. What follows them inside an env is as a rule only a clip."""
    observations, rewards = passed_on(env, env.unwrapped) if has_attr(env, "update_running_mean") else (False, False)
    whole = observations and env.has_attr("obs_rms") and env.get_attr("obs_rms")[0].mean.shape == env.observation_space.shape
    keys = [""] if whole else []
    return [*keys, _REWARDS] if rewards and env.has_attr("return_rms") else [*keys]


class Rescaling:
    """Watches one rollout. Afterwards it and the replay can be put into the latest units, so that their steps agree.

    Units are (envs, 2, ...): what is subtracted, and what is divided by. One row serves all envs if they have it in common.
    """

    def __init__(self, env: VecEnv, normalizer: VecNormalize | None, keys: list[str | None]) -> None:
        self.env, self.normalizer = env, normalizer
        self.noted: dict[str | None, list[np.ndarray]] = {key: [] for key in keys}  # before each step, and after the last
        self.counts: dict[str | None, float] = {}  # the steps of an env that are in its statistics
        self.steps: list[np.ndarray] = []
        self._note_units()

    @classmethod
    def of(cls, env: VecEnv) -> "Rescaling | None":
        normalizer = unwrap_vec_normalize(env)
        keys = _keys_under_gymnasium(env) if normalizer is None else _keys_under_vec_normalize(env, normalizer)
        return cls(env, normalizer, keys) if keys else None

    def record(self, rewards: np.ndarray, idle: np.ndarray | None) -> None:
        """Call it straight after the env's step."""
        raw = rewards if self.normalizer is None else self.normalizer.old_reward
        self.steps.append(np.stack([raw, rewards, 0 * rewards if idle is None else idle]))
        self._note_units()

    def _note_units(self) -> None:
        epsilon = _GYMNASIUMS_EPSILON if self.normalizer is None else self.normalizer.epsilon
        for key, noted in self.noted.items():
            moments = self._moments(key)
            units = [(0 if key is _REWARDS else each.mean, np.sqrt(each.var + epsilon)) for each in moments]
            noted.append(np.array(units, float))
            self.counts[key] = moments[0].count

    def _latest(self, key: str | None) -> np.ndarray:
        """The units that each env's steps are put into."""
        own = self.noted[key][-1]
        return own + 0.5 ** (self.counts[key] / _POOLED_STEPS) * (own.mean(0) - own)

    def _moments(self, key: str | None) -> list[Any]:
        """Those of each env, or of all together."""
        if self.normalizer is None:
            return self.env.get_attr("return_rms" if key is _REWARDS else "obs_rms")
        return [self.normalizer.ret_rms if key is _REWARDS else moments_of(self.normalizer)[key]]

    def for_acting(self, observations: Any) -> Any:
        """The env's newest observations, in the latest units."""
        if "" not in self.noted or len(self.noted[""][-1]) == 1:
            return observations
        ratio, shift = _conversion(self.noted[""][-1], self._latest(""))
        return (observations * ratio + shift).astype(observations.dtype)

    def converted(self, rollout: Transitions) -> Transitions:
        raw, seen, idle = np.stack(self.steps, -1)
        (envs, times), cut = real_steps(idle, len(rollout)), rollout.cut_short.cpu().numpy()
        observations, finals = (map_leaves(th.clone, part) for part in (rollout.observations, rollout.final_observations))
        rewards = rollout.rewards.clone()
        for key in self.noted:
            if key is not _REWARDS:
                self._convert_steps(key, _leaf(observations, key), envs, times)
                self._convert_steps(key, _leaf(finals, key), envs[cut], times[cut] + 1)
            elif self.normalizer is None:
                self._convert_steps(key, rewards, envs, times + 1)
            else:  # from the env's own, so that equal rewards stay equal and are clipped alike
                rewards -= rewards.new_tensor(seen[envs, times])  # this leaves what callbacks have added
                self._convert_steps(key, rewards, envs, times + 1)
                rewards += rewards.new_tensor(self.normalizer.normalize_reward(raw[envs, times]))
        return replace(rollout, observations=observations, final_observations=finals, rewards=rewards)

    def _convert_steps(self, key: str | None, rows: th.Tensor, envs: np.ndarray, times: np.ndarray) -> None:
        latest = self._latest(key)
        owners = envs % len(latest)
        _convert(rows, np.array(self.noted[key])[times, owners], latest[owners])

    def convert_replay(self, replay: Replay) -> dict[str | None, np.ndarray]:
        """Give its new units, which are the envs' mean. If it names no old ones, the rollout's first stand in."""
        units = {}
        for key, noted in self.noted.items():
            old, new = replay.units.get(key, noted[0].mean(0, keepdims=True)), noted[-1].mean(0, keepdims=True)
            if replay.n_slots and not replay.has_notes:
                _convert(
                    replay.columns["rewards"] if key is _REWARDS else _leaf(replay.columns["observations"], key), old, new
                )
            units[key] = new if np.isfinite(new).all() else old
        return units


def _conversion(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the shift from some units to others."""
    return old[:, 1] / new[:, 1], (old[:, 0] - new[:, 0]) / new[:, 1]


def _convert(rows: th.Tensor, old: np.ndarray, new: np.ndarray) -> None:
    """In place. Integers were stored without the wrapper, and a NaN from the env must not spoil the replay."""
    if rows.is_floating_point():
        ratio, shift = map(rows.new_tensor, _conversion(old, new))
        if ratio.isfinite().all() and shift.isfinite().all():
            rows.mul_(ratio).add_(shift)


def _leaf(observations: Any, key: str) -> th.Tensor:
    leaves = without_memory(observations)
    return leaves[key] if key else leaves

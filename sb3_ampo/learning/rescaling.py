"""Following a ``VecNormalize`` that is still learning, under which each step comes in units of its own."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ampo.learning.memory import without_memory
from sb3_ampo.learning.replay import Ring
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.idle_steps import real_steps
from sb3_ampo.spaces.observations import map_leaves
from sb3_ampo.spaces.preprocessing import moments_of, passed_on


class _Units:
    """What is subtracted from one array and what it is divided by, before each step of a rollout and after its last."""

    def __init__(self) -> None:
        self.means: list[np.ndarray] = []
        self.deviations: list[np.ndarray] = []

    def note(self, mean: Any, variance: Any) -> None:
        self.means.append(np.array(mean))
        self.deviations.append(np.sqrt(variance))

    def convert(self, rows: th.Tensor, times: np.ndarray | int) -> None:
        """In place, from the units of these times to the latest."""
        means, deviations = (np.take(noted, times, axis=0) for noted in (self.means, self.deviations))
        ratio, shift = (rows.new_tensor(part / self.deviations[-1]) for part in (deviations, means - self.means[-1]))
        if ratio.isfinite().all() and shift.isfinite().all():  # a NaN from the env must not spoil the replay
            rows.mul_(ratio).add_(shift)


class Rescaling:
    """Watches one rollout. Afterwards it and the replay can be put into the latest units, so that their steps agree."""

    def __init__(self, normalizer: VecNormalize, observations: bool, rewards: bool) -> None:
        self.normalizer, self.rewards = normalizer, _Units() if rewards else None
        self.observations = {key: _Units() for key in moments_of(normalizer)} if observations else {}
        self.steps: list[np.ndarray] = []
        self._note_units()

    @classmethod
    def of(cls, env: VecEnv) -> "Rescaling | None":
        normalizer = unwrap_vec_normalize(env)
        if normalizer is None or not normalizer.training:
            return None
        observations, rewards = passed_on(env, normalizer)
        return cls(normalizer, observations and normalizer.norm_obs, rewards and normalizer.norm_reward)

    def record(self, rewards: np.ndarray, idle: np.ndarray | None) -> None:
        """Call it straight after the env's step."""
        self.steps.append(np.stack([self.normalizer.old_reward, rewards, 0 * rewards if idle is None else idle]))
        self._note_units()

    def _note_units(self) -> None:
        normalizer = self.normalizer
        for key, units in self.observations.items():
            moments = moments_of(normalizer)[key]
            units.note(moments.mean, moments.var + normalizer.epsilon)
        if self.rewards is not None:
            self.rewards.note(0.0, normalizer.ret_rms.var + normalizer.epsilon)

    def converted(self, rollout: Transitions) -> Transitions:
        raw, seen, idle = np.stack(self.steps, -1)
        envs, times = real_steps(idle, len(rollout))
        observations, finals = (map_leaves(th.clone, part) for part in (rollout.observations, rollout.final_observations))
        self._convert_observations(observations, times)
        self._convert_observations(finals, times[rollout.cut_short.cpu().numpy()] + 1)
        rewards = rollout.rewards
        if self.rewards is not None:  # from the env's own, so that equal rewards stay equal and are clipped alike
            edits = rewards - rewards.new_tensor(seen[envs, times])
            self.rewards.convert(edits, times + 1)
            rewards = edits + rewards.new_tensor(self.normalizer.normalize_reward(raw[envs, times]))
        return replace(rollout, observations=observations, final_observations=finals, rewards=rewards)

    def convert_replay(self, ring: Ring) -> None:
        """From the units that the rollout began with."""
        if ring.n_slots and not ring.has_notes:
            self._convert_observations(ring.columns["observations"], 0)
            if self.rewards is not None:
                self.rewards.convert(ring.columns["rewards"], 0)

    def _convert_observations(self, observations: Any, times: np.ndarray | int) -> None:
        leaves = without_memory(observations)
        for key, units in self.observations.items():
            if (leaf := leaves[key] if key else leaves).is_floating_point():  # or it was stored without VecNormalize
                units.convert(leaf, times)

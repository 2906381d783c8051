"""Evaluation episodes, with the masks that training used and a recurrent agent's state."""

import inspect
import pickle
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ampo.experiments.envs import has_time_limit, make_env
from sb3_ampo.experiments.videos import recording
from sb3_ampo.spaces.masks import MASK_KEY

# A greedy policy can loop for ever where there is no time limit. Once it has, its other episodes get less patience.
STEP_LIMIT, STEP_LIMIT_AFTER_A_CUT = 200_000, 10_000
SEED_OFFSET = 1_000_000  # a run's own seed would evaluate it on the episodes that it trained on
_REMEMBERED_ACTIONS = 256


@dataclass
class Episodes:
    """An episode is a success if its last ``info`` has a true ``is_success``.

    :param cut: for each episode, whether it was stopped before its end, so that its return is only a part
    """

    returns: list[float] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    reports_success: bool = False
    cut: list[bool] = field(default_factory=list)

    def record(self, episode_return: float, info: dict[str, Any], cut: bool) -> None:
        self.returns.append(float(episode_return))
        self.successes.append(bool(info.get("is_success")))
        self.reports_success |= "is_success" in info
        self.cut.append(cut)


def play(
    model: BaseAlgorithm,
    env_id: str,
    options: dict[str, Any],
    statistics: VecNormalize | None,
    *,
    n_episodes: int,
    seed: int | None,
    greedy: bool,
    video_folder: Path | None = None,
) -> Episodes:
    """Episodes on a new env, in the env's own unit. ``statistics`` is the VecNormalize of training.

    :param video_folder: where to write a video of each episode
    """
    camera = None if video_folder is None else partial(recording, folder=video_folder, n_episodes=n_episodes)
    with closing(make_env(env_id, options | {"n_envs": 1}, seed, camera)) as env:
        normalizer = unwrap_vec_normalize(env)
        if normalizer is not None and statistics is not None:
            normalizer.training = False
            if statistics.norm_obs:
                normalizer.obs_rms = statistics.obs_rms
        return _play(_Player(model, env, greedy), env, n_episodes)


def _play(player: "_Player", env: VecEnv, n_episodes: int) -> Episodes:
    episodes, limit = Episodes(), np.inf if has_time_limit(env) else STEP_LIMIT
    observation, starts, steps, longest = env.reset(), True, 0, 0
    info: dict[str, Any] = {}
    while len(episodes.returns) < n_episodes:
        action = player.act(observation, env.unwrapped.reset_infos[0] if starts else info, starts)
        observation, _, (starts,), (info,) = env.step(action)
        steps += 1
        if starts and "episode" in info:  # an Atari game's lost life is a `done` too
            episodes.record(info["episode"]["r"], info, cut=False)
            steps, longest = 0, max(longest, steps)
        elif steps >= limit:
            episodes.record(env.env_method("return_so_far")[0], info, cut=True)
            observation, starts, steps = env.reset(), True, 0
            limit = min(max(STEP_LIMIT_AFTER_A_CUT, 2 * longest), limit)
    return episodes


class _Player:
    """Remembers its latest greedy actions, so that a loop costs little more than the env's own steps."""

    def __init__(self, model: Any, env: VecEnv, greedy: bool) -> None:
        self.model, self.env, self.greedy = model, env, greedy
        self.state: Any = None
        self.actions: dict[bytes, Any] = {}
        self.masks_by_method = env.has_attr("action_masks") and "action_masks" in inspect.signature(model.predict).parameters
        # A policy reads the masks in its observations by itself.
        in_observations = MASK_KEY in list(getattr(env.observation_space, "keys", list)())
        self.masks_by_info = bool(getattr(model.policy, "trained_with_masks", False)) and not in_observations

    def act(self, observation: Any, info: dict[str, Any], starts: bool) -> Any:
        masks = self._masks(info)
        situation = pickle.dumps((observation, masks)) if self.greedy and self.state is None else None
        if situation in self.actions:
            return self.actions[situation]
        action, self.state = self.model.predict(
            observation, state=self.state, episode_start=np.array([starts]), deterministic=self.greedy, **masks
        )
        if situation is not None and self.state is None:
            if len(self.actions) == _REMEMBERED_ACTIONS:
                self.actions.clear()
            self.actions[situation] = action
        return action

    def _masks(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.masks_by_method:
            return {"action_masks": np.stack(self.env.env_method("action_masks"))}
        if not self.masks_by_info:
            return {}
        if MASK_KEY not in info:
            raise ValueError(
                "The model was trained with action masks, but this env has no action_masks() method, "
                f"and no {MASK_KEY!r} in its observation or its info"
            )
        return {"action_masks": np.stack([info[MASK_KEY]])}

"""The envs of our configs, and what the Zoo's own envs lack: flat observations, masks and an end to evaluation."""

import warnings
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.experiments.envs import register_minatar
from sb3_ampo.experiments.evaluation import STEP_LIMIT, STEP_LIMIT_AFTER_A_CUT
from sb3_ampo.spaces.masks import MASK_KEY


def register() -> None:
    if find_spec("minatar"):
        register_minatar()
    if "Taxi-v4" not in gym.registry:
        earlier = gym.spec("Taxi-v3")
        gym.register(
            "Taxi-v4",
            f"{__name__}:_taxi",
            reward_threshold=earlier.reward_threshold,
            max_episode_steps=earlier.max_episode_steps,
        )


def _taxi(render_mode: str | None = None) -> gym.Env:
    """Before Gymnasium 1.3. Version 4 changed only what the env's arguments do, so this takes none of them."""
    from gymnasium.envs.toy_text import TaxiEnv

    return TaxiEnv(render_mode=render_mode)


class MaskedAgent:
    """Stands in for a model where the Zoo calls ``predict`` without the masks of ``env``."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        self.model, self.env = model, env
        self.by_method = env.has_attr("action_masks")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def predict(self, observation: Any, *arguments: Any, **options: Any) -> Any:
        policy = self.model.policy
        if self.by_method:
            options["action_masks"] = np.stack(self.env.env_method("action_masks"))
        elif policy.trained_with_masks and not policy.reads_observation_masks:
            raise ValueError(
                f"The model was trained with action masks, but the env has no action_masks() and no obs[{MASK_KEY!r}]. "
                "The Zoo cannot pass masks from the info; `sb3-ampo evaluate` can"
            )
        return self.model.predict(observation, *arguments, **options)


class EvaluationLimit(gym.Wrapper):
    """Cuts an episode in which a greedy policy seems to loop, as ``sb3-ampo evaluate`` does, and says so."""

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self.monitor, self.limit = monitor, STEP_LIMIT

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        rewards = self.monitor.rewards
        if len(rewards) >= self.limit and not (terminated or truncated):
            warnings.warn(
                f"An evaluation episode was cut after {len(rewards):,} steps, so the Zoo's figure of {sum(rewards):g} is "
                "only its return up to the cut. Give the env a time limit with --env-kwargs max_episode_steps:N",
                stacklevel=1,
            )
            truncated, info = True, info | {"episode": {"r": sum(rewards), "l": len(rewards)}}
            self.limit = max(STEP_LIMIT_AFTER_A_CUT, 2 * max(self.monitor.episode_lengths, default=0))
        return observation, reward, terminated, truncated, info

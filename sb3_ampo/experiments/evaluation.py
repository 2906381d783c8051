"""Evaluation episodes, with action masks where the env has them."""

import inspect
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ampo.experiments.envs import make_env

# A greedy policy can loop for ever where there is no time limit.
STEP_LIMIT = 10_000


class _MaskedPredictor:
    def __init__(self, model: Any, env: VecEnv) -> None:
        self.model = model
        self.env = env

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.predict(*args, **kwargs, action_masks=np.stack(self.env.env_method("action_masks")))


def evaluate(
    model: BaseAlgorithm,
    env_id: str,
    options: dict[str, Any],
    statistics: VecNormalize | None,
    *,
    n_episodes: int,
    seed: int | None,
    greedy: bool,
) -> list[float]:
    """Episode returns on a new env, in the env's own unit. ``statistics`` is the VecNormalize of training."""
    env = make_env(env_id, options | {"n_envs": 1}, seed, STEP_LIMIT)
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and statistics is not None:
        normalizer.training = False
        if statistics.norm_obs:
            normalizer.obs_rms = statistics.obs_rms
    masked = env.has_attr("action_masks") and "action_masks" in inspect.signature(model.predict).parameters
    predictor: Any = _MaskedPredictor(model, env) if masked else model
    try:
        returns, _ = evaluate_policy(predictor, env, n_episodes, deterministic=greedy, return_episode_rewards=True)
    finally:
        env.close()
    return np.asarray(returns, dtype=float).tolist()

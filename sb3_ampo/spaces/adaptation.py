"""Any env that the agents take, in a form that SB3 takes."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.spaces.structure import FlattenStructure, VecFlattenStructure, is_nested
from sb3_ampo.spaces.vector_envs import BatchedEnv, is_batched_env


def adapt_env(env: Any) -> Any:
    """A Gymnasium env or a VecEnv with flat observations."""
    if is_batched_env(env):
        return BatchedEnv(env)
    if is_nested(getattr(env, "observation_space", None)):
        return VecFlattenStructure(env) if isinstance(env, VecEnv) else FlattenStructure(env)
    return env

"""Any env that the agents take, in a form that SB3 takes."""

from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv

from sb3_ampo.spaces.batches import is_batched_env
from sb3_ampo.spaces.masks import mark_newest_mask
from sb3_ampo.spaces.structure import COMPOSITE, FlattenStructure, VecFlattenStructure, by_path, is_nested, named_leaves
from sb3_ampo.spaces.vector_envs import BatchedEnv, layers


def adapt_env(env: Any) -> Any:
    """A Gymnasium env or a VecEnv with flat observations."""
    if is_batched_env(env):
        env = BatchedEnv(env)
    elif isinstance(env, VecEnv):
        _adapt_layers(env)
    if is_nested(getattr(env, "observation_space", None)):
        env = VecFlattenStructure(env) if isinstance(env, VecEnv) else FlattenStructure(env)
    mark_newest_mask(getattr(env, "observation_space", None), env)
    return env


def _adapt_layers(env: VecEnv) -> None:
    for layer in layers(env):
        if is_batched_env(vars(layer).get("venv")) and isinstance(layer.venv, VecEnv):
            layer.venv = BatchedEnv(layer.venv)
        if isinstance(layer, VecCheckNan) and isinstance(layer.action_space, COMPOSITE):
            vars(layer)["check_array_value"] = partial(_check_hybrid_actions, layer)


def _check_hybrid_actions(checker: VecCheckNan, name: str, values: np.ndarray) -> list[tuple[str, str]]:
    """``VecCheckNan`` reads only arrays of numbers, and a batch of hybrid actions is an array of objects."""
    if values.dtype == object:
        paths = named_leaves(checker.action_space)
        values = np.concatenate([np.ravel(leaf) for action in values for leaf in by_path(action, paths).values()])
    return VecCheckNan.check_array_value(checker, name, values)

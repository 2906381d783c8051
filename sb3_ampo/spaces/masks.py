"""Where an env keeps its action masks: a method, a key of the observation, or a key of the info."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ampo.arrays import Array
from sb3_ampo.spaces.actions import ActionLayout

MASK_KEY = "action_mask"


class MaskSource:
    """Gives the legal choices of every env before each step. This one has none."""

    def __init__(self, env: VecEnv, layout: ActionLayout, strict: bool) -> None:
        """:param layout: a ``numpy_twin``"""
        self.env, self.layout, self.strict = env, layout, strict

    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        """The masks as the env gives them. ``infos`` are the last step's, or None after a reset of all envs."""
        return None

    def legal(self, raw: Any, idle: np.ndarray | None) -> np.ndarray | None:
        """:param idle: the envs that will ignore their action, and so need no legal one"""
        if raw is None:
            return None
        if idle is not None and idle.any():
            raw = [np.ones(self.layout.mask_length) if skip else np.ravel(mask) for mask, skip in zip(raw, idle, strict=True)]
        return self.layout.read_masks(raw, self.env.num_envs)


class MethodMasks(MaskSource):
    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        return self.env.env_method("action_masks")


class ObservationMasks(MaskSource):
    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        return observations[MASK_KEY]

    def legal(self, raw: Any, idle: np.ndarray | None) -> np.ndarray | None:
        return super().legal(raw, idle) if self.strict else legal_in_observation(self.layout, raw)


class InfoMasks(MaskSource):
    """After an automatic reset the step's info belongs to the episode that ended, so the reset's is read instead."""

    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        firsts = getattr(self.env.unwrapped, "reset_infos", [{}] * self.env.num_envs)
        infos = [first if start else info for first, info, start in zip(firsts, infos or firsts, episode_starts, strict=True)]
        if not all(MASK_KEY in info for info in infos):
            raise ValueError(
                f"use_masking=True needs an env with an action_masks() method, or else with {MASK_KEY!r} in its "
                "observation, or in the info of every step and reset"
            )
        return [info[MASK_KEY] for info in infos]


def legal_in_observation(layout: ActionLayout, masks: Array) -> Array:
    """Where such a key rules out everything, as board games' do at the end, it is taken to rule out nothing."""
    legal = layout.legal(masks.reshape(-1, layout.mask_length) > 0)
    return legal | layout.stranded(legal)


def holds_masks(space: spaces.Space, layout: ActionLayout) -> bool:
    """Whether observations have a key that can only be a mask for these actions: the right size, and values from 0 to 1."""
    leaf = space.spaces.get(MASK_KEY) if isinstance(space, spaces.Dict) else None
    if isinstance(leaf, spaces.Box):
        flags = leaf.low.min() == 0 and leaf.high.max() == 1
    else:
        flags = isinstance(leaf, spaces.MultiBinary) or (isinstance(leaf, spaces.MultiDiscrete) and (leaf.nvec == 2).all())
    return bool(flags and leaf is not None and np.prod(leaf.shape or ()) == layout.mask_length)


def has_mask_method(env: VecEnv) -> bool:
    try:
        return env.has_attr("action_masks")
    except (AttributeError, NotImplementedError):
        return False  # adapters around other libraries' pools leave this part of a VecEnv out


def find_masks(env: VecEnv, layout: ActionLayout, use_masking: bool | None, trusts_key: bool) -> type[MaskSource]:
    """:param trusts_key: whether an observation's key counts without ``use_masking=True``"""
    if use_masking is False:
        return MaskSource
    if has_mask_method(env):
        return MethodMasks
    space = env.observation_space
    if use_masking and isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
        if np.prod(space[MASK_KEY].shape or ()) != layout.mask_length:
            raise ValueError(f"obs[{MASK_KEY!r}] is {space[MASK_KEY]}; expected length {layout.mask_length}")
    elif use_masking:
        return InfoMasks
    elif not (trusts_key and holds_masks(space, layout)):
        return MaskSource
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None or not normalizer.norm_obs or MASK_KEY not in (normalizer.norm_obs_keys or ()):
        return ObservationMasks
    problem = f"VecNormalize changes obs[{MASK_KEY!r}], so it cannot serve as a mask: leave it out of norm_obs_keys"
    if use_masking:
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=4)
    return MaskSource

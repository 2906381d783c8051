"""Where an env keeps its action masks: a method, a key of the observation, or a key of the info."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ampo.arrays import Array, cast
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.vector_envs import has_attr, layers

MASK_KEY = "action_mask"
# An attribute of the key's space, and so a part of saved models.
_NEWEST = "newest_mask_entries"
_WAY_OUT = "To train without masks, pass use_masking=False to learn()"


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
            anything = np.ones_like(raw[idle.argmin()])
            raw = [anything if skip else mask for mask, skip in zip(raw, idle, strict=True)]
        return self.layout.read_masks(raw, self.env.num_envs)


class MethodMasks(MaskSource):
    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        return self.env.env_method("action_masks")


class ObservationMasks(MaskSource):
    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        return observations[MASK_KEY]

    def legal(self, raw: Any, idle: np.ndarray | None) -> np.ndarray | None:
        space = self.env.observation_space
        return super().legal(_flags(raw, space), idle) if self.strict else legal_in_observation(self.layout, raw, space)


class InfoMasks(MaskSource):
    """After an automatic reset the step's info belongs to the episode that ended, so the reset's is read instead."""

    def raw(self, observations: Any, infos: Any, episode_starts: Any) -> Any:
        firsts = getattr(self.env.unwrapped, "reset_infos", [{}] * self.env.num_envs)
        infos = [first if start else info for first, info, start in zip(firsts, infos or firsts, episode_starts, strict=True)]
        return [info.get(MASK_KEY) for info in infos]

    def legal(self, raw: Any, idle: np.ndarray | None) -> np.ndarray | None:
        if any(mask is None and (idle is None or not idle[index]) for index, mask in enumerate(raw)):
            raise ValueError(
                f"{'use_masking=True' if self.strict else 'This model was trained with action masks, so it'} needs an env "
                f"with an action_masks() method, or else with {MASK_KEY!r} in its observation, or in the info of every "
                f"step and reset. {_WAY_OUT}"
            )
        return super().legal(raw, idle)


def find_masks(env: VecEnv, layout: ActionLayout, use_masking: bool | None, trained_with_masks: bool) -> type[MaskSource]:
    if use_masking is False:
        return MaskSource
    space = env.observation_space
    keys = [key for key in space.spaces if MASK_KEY in str(key).split("/")] if isinstance(space, spaces.Dict) else []
    by_method = has_mask_method(env)
    if not (by_method or keys or use_masking or trained_with_masks):
        return MaskSource
    if layout.continuous:
        raise ValueError(f"Action masks rule out bins, and a Box action has none by default: give n_bins. {_WAY_OUT}")
    if by_method or not keys:
        return MethodMasks if by_method else InfoMasks
    if MASK_KEY not in keys:
        raise ValueError(f"obs[{keys[0]!r}] cannot serve as a mask, which must be one array at obs[{MASK_KEY!r}]. {_WAY_OUT}")
    if problem := _problem(space, layout, any_bounds=bool(use_masking or trained_with_masks)):
        raise ValueError(f"obs[{MASK_KEY!r}] cannot serve as a mask: {problem}. {_WAY_OUT}")
    return ObservationMasks


def has_mask_method(env: VecEnv) -> bool:
    return has_attr(env, "action_masks")


def holds_masks(space: spaces.Space, layout: ActionLayout) -> bool:
    """Whether observations have a key that can only be a mask for these actions: the right size, and values from 0 to 1."""
    return _has_key(space) and not layout.continuous and not _problem(space, layout, any_bounds=False)


def legal_in_observation(layout: ActionLayout, masks: Array, space: spaces.Space) -> Array:
    """Where such a key rules out everything, as board games' do at the end, it is taken to rule out nothing.

    :param space: that of the whole observation
    """
    legal = layout.legal(_flags(masks, space))
    return legal | layout.stranded(legal)


def mark_newest_mask(space: Any, env: Any) -> None:
    """If ``env`` stacks frames, note on ``space`` where the newest mask lies. The stack's shape alone does not tell."""
    if not _has_key(space):
        return
    leaf = space[MASK_KEY]
    entries = np.arange(math.prod(leaf.shape or ())).reshape(leaf.shape or ())
    for layer in layers(env) if isinstance(env, VecEnv) else ():
        if isinstance(layer, VecFrameStack) and _has_key(layer.observation_space):
            stack = layer.stacked_obs.sub_stacked_observations[MASK_KEY]
            entries = np.split(entries, stack.n_stack, stack.repeat_axis)[-1]
    if entries.ndim > 1 and len(entries) == _gymnasium_stack_size(env):
        entries = entries[-1]
    vars(leaf).pop(_NEWEST, None)
    if entries.size < math.prod(leaf.shape or ()):
        setattr(leaf, _NEWEST, entries.ravel().tolist())


def _gymnasium_stack_size(env: Any) -> int | None:
    """That of a ``FrameStackObservation``, which may be in another process."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else None
    return env.get_attr("stack_size", [0])[0] if has_attr(env, "stack_size") else None


def _flags(masks: Array, space: Any) -> Array:
    """(batch, length), from the newest frame.

    The sign survives ``VecNormalize``: its running mean of zeros and ones starts at 0 and never reaches 1.
    """
    leaf = space[MASK_KEY]
    flags = cast(masks, "float32").reshape(-1, math.prod(leaf.shape)) > 0  # older ONNX runtimes cannot compare bytes
    return flags[:, getattr(leaf, _NEWEST)] if hasattr(leaf, _NEWEST) else flags


def _problem(space: Any, layout: ActionLayout, any_bounds: bool) -> str | None:
    leaf = space[MASK_KEY]
    length = len(getattr(leaf, _NEWEST)) if hasattr(leaf, _NEWEST) else math.prod(leaf.shape)
    if length not in (lengths := sorted({layout.mask_length, layout.n_choices})):
        return f"it has {length} entries; expected length {' or '.join(map(str, lengths))}"
    if is_image_space(leaf):
        return f"SB3 takes {leaf} for an image and may reorder it, so give it bounds of 0 and 1"
    if isinstance(leaf, spaces.Box):
        binary = leaf.low.min() >= 0 and leaf.high.max() == 1
    else:
        binary = isinstance(leaf, spaces.MultiBinary) or (isinstance(leaf, spaces.MultiDiscrete) and (leaf.nvec == 2).all())
    if binary or any_bounds:
        return None
    return f"{leaf} is not bounded by 0 and 1, and only use_masking=True takes any positive entry for a legal action"


def _has_key(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces

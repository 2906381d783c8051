"""What SB3's VecEnv wrappers do to observations, in torch, so that an exported graph can hold it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ampo.arrays import cast
from sb3_ampo.spaces.structure import VecFlattenStructure, named_leaves

Batch = dict[str, th.Tensor]  # under the paths of `named_leaves`
_KEEP_OBSERVATIONS = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, VecFlattenStructure)
_BUILT_IN = (VecNormalize, VecFrameStack, VecTransposeImage)


@dataclass
class Preprocessing:
    """Steps from observations of ``inputs`` to those of the policy.

    :param steps: each takes the batch and the stacked frames, and gives the next batch. A stack updates the frames
    :param frames: the spaces of the stack that the caller carries from one call to the next, if there is one
    """

    inputs: dict[str, Any]
    steps: list[Callable[[Batch, Batch], Batch]] = field(default_factory=list)
    frames: dict[str, Any] = field(default_factory=dict)

    def __call__(self, batch: Batch, frames: Batch) -> tuple[Batch, Batch]:
        frames = dict(frames)
        for step in self.steps:
            batch = step(batch, frames)
        return batch, frames


def wrappers_of(env: VecEnv | None) -> list[VecEnvWrapper]:
    """From the innermost to the outermost. A VecNormalize that was unpickled wraps nothing."""
    return [*wrappers_of(env.venv), env] if isinstance(env, VecEnvWrapper) else []


def moments_of(normalizer: VecNormalize) -> dict[str, Any]:
    """Its running mean and variance for each entry that it scales."""
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def passed_on(env: VecEnv, inner: VecEnv) -> tuple[bool, bool]:
    """Whether the wrappers around ``inner`` are known to leave its observations as they are, and its rewards."""
    changing = {type(wrapper) for wrapper in wrappers_of(env)[len(wrappers_of(inner)) :]} - set(_KEEP_OBSERVATIONS)
    return not changing, changing <= {VecFrameStack, VecTransposeImage}


def refuse_unknown_wrappers(wrappers: list[VecEnvWrapper], remedy: str) -> None:
    for wrapper in wrappers:
        if type(wrapper) not in (*_KEEP_OBSERVATIONS, *_BUILT_IN):
            raise ValueError(f"{type(wrapper).__name__} may change observations, and cannot be built into the graph. {remedy}")


def of_wrappers(env: VecEnv) -> Preprocessing:
    """All that the env's VecEnv wrappers do, from single observations of the env inside them."""
    wrappers = wrappers_of(env)
    refuse_unknown_wrappers(wrappers, "Leave raw_observations out, and keep that wrapper in front of the graph")
    result = Preprocessing(named_leaves(env.unwrapped.observation_space))
    for wrapper in wrappers:
        before = named_leaves(wrapper.venv.observation_space)
        if isinstance(wrapper, VecNormalize) and wrapper.norm_obs:
            result.steps.append(_Normalization(wrapper, before))
        elif isinstance(wrapper, VecTransposeImage) and not wrapper.skip:
            images = [path for path, leaf in before.items() if is_image_space(leaf)]
            result.steps.append(partial(_put_channels_first, images))
        elif isinstance(wrapper, VecFrameStack):
            if result.frames:
                raise ValueError("The graph can hold one VecFrameStack, but the env has two")
            result.frames = named_leaves(wrapper.observation_space)
            axes = {path: _stacking_axis(leaf.shape, result.frames[path].shape) for path, leaf in before.items()}
            result.steps.append(partial(_stack, result.frames, axes))
    return result


def of_statistics(space: spaces.Space, normalizers: list[VecNormalize]) -> Preprocessing:
    """The normalisation alone, for observations of ``space``. They may be stacks of what a normalizer saw."""
    inputs = named_leaves(space)
    return Preprocessing(inputs, [_Normalization(normalizer, inputs) for normalizer in normalizers if normalizer.norm_obs])


class _Normalization:
    def __init__(self, normalizer: VecNormalize, leaves: dict[str, Any]) -> None:
        moments = moments_of(normalizer)
        if not moments.keys() <= leaves.keys():
            raise ValueError(f"VecNormalize has statistics for {list(moments)}, but the model observes {list(leaves)}")
        self.limit = normalizer.clip_obs
        self.means = {path: th.tensor(m.mean) for path, m in moments.items()}
        self.deviations = {path: th.tensor(np.sqrt(m.var + normalizer.epsilon)) for path, m in moments.items()}
        self.axes = {path: _stacking_axis(m.mean.shape, leaves[path].shape) for path, m in moments.items()}

    def __call__(self, batch: Batch, _frames: Batch) -> Batch:
        stacks = {path: self._frames_of(path, batch[path]) for path in self.means}
        # Before an episode has filled the stack, VecFrameStack pads it with zeros, which were never normalised.
        filled = sum((stack != 0).flatten(2).long().sum(2) for stack in stacks.values())
        started = th.as_tensor(filled).cumsum(1) > 0
        return batch | {path: self._normalize(path, stack, started) for path, stack in stacks.items()}

    def _frames_of(self, path: str, value: th.Tensor) -> th.Tensor:
        """(batch, n_frames, *the frame's shape, 1)."""
        mean, axis = self.means[path], self.axes[path]
        frames = [value] if axis is None else value.split(mean.shape[axis], axis + 1)
        return th.stack([frame.double() for frame in frames], 1).unsqueeze(-1)

    def _normalize(self, path: str, stack: th.Tensor, started: th.Tensor) -> th.Tensor:
        scaled = (stack.squeeze(-1) - self.means[path]) / self.deviations[path]
        *earlier, newest = scaled.clamp(-self.limit, self.limit).float().unbind(1)
        if (axis := self.axes[path]) is None:
            return newest
        return th.cat([*(where_rows(started[:, age], frame, 0.0) for age, frame in enumerate(earlier)), newest], axis + 1)


def where_rows(condition: th.Tensor, values: th.Tensor, other: Any) -> th.Tensor:
    """The rows of ``values`` for which ``condition`` holds, and ``other`` in the rest."""
    return th.where(condition.reshape(-1, *[1] * (values.ndim - 1)), values, other)


def _stacking_axis(frame: tuple[int, ...], stack: tuple[int, ...]) -> int | None:
    """Along which axis frames of one shape make up the other; None if the shapes are the same."""
    if frame == stack:
        return None
    if len(frame) == len(stack):
        axis, *others = [axis for axis in range(len(frame)) if frame[axis] != stack[axis]]
        if not others and stack[axis] % frame[axis] == 0:
            return axis
    raise ValueError(f"VecNormalize's statistics have shape {frame}, which does not fit observations of shape {stack}")


def _put_channels_first(images: list[str], batch: Batch, _frames: Batch) -> Batch:
    return batch | {path: batch[path].permute(0, 3, 1, 2) for path in images}


def _stack(stacked: dict[str, Any], axes: dict[str, int | None], batch: Batch, frames: Batch) -> Batch:
    for path, space in stacked.items():
        newest: Any = cast(batch[path], space.dtype.name)
        if (axis := axes[path]) is not None:
            size = newest.shape[axis + 1]
            newest = th.cat([frames[path].narrow(axis + 1, size, space.shape[axis] - size), newest], axis + 1)
        frames[path] = newest
    return dict(frames)

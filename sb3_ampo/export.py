"""A trained policy as one ONNX graph: preprocessing, features, scores and projection."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from sb3_ampo.common.agent import MirrorDescentAlgorithm
from sb3_ampo.common.overrides import has_hooks, overrides
from sb3_ampo.common.saving import atomic_path
from sb3_ampo.extras import require
from sb3_ampo.spaces.masks import MASK_KEY, legal_in_observation
from sb3_ampo.spaces.observations import categories
from sb3_ampo.spaces.preprocessing import (
    Preprocessing,
    moments_of,
    of_statistics,
    of_wrappers,
    refuse_unknown_wrappers,
    where_rows,
    wrappers_of,
)
from sb3_ampo.spaces.structure import by_path

MASKS_INPUT = "action_masks"
MEMORY_INPUTS = ("hidden", "cell")
_EXAMPLE_ROWS = 2  # a batch of one would be taken for a constant
_TRACED_OVERRIDES = ("_predict", "get_distribution", "probabilities", "project")
# `forward` acts in training but not in `predict`, so a policy that replaces it has two ways to act. The rest run in NumPy.
_REFUSED_OVERRIDES = ("forward", "predict", "obs_to_tensor")
_GIVE_STATISTICS = (
    "Pass vec_normalize=VecNormalize.load(path, env) with the saved statistics, "
    "or vec_normalize=False for a graph that takes normalised observations"
)


def input_name(path: str) -> str:
    """The graph's name for the observation's entry at ``path``."""
    return path or "observation"


def part_name(whole: str, path: str) -> str:
    """The graph's name for the entry of an action, or of a stack of frames, at ``path``."""
    return f"{whole}/{path}" if path else whole


class _Graph(nn.Module):
    def __init__(self, model: MirrorDescentAlgorithm, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.masked = bool(model.policy.trained_with_masks) and not model.policy.reads_observation_masks
        self.overridden = _overrides_to_trace(model, self.masked)
        self.policy: Any = deepcopy(model.policy).cpu().eval()
        self.preprocessing = preprocessing
        self.examples = self._example_inputs()
        self.input_names = [name for name, _ in self.examples]

    def _example_inputs(self) -> list[tuple[str, th.Tensor]]:
        policy = self.policy
        inputs = [(input_name(path), _example(space)) for path, space in self.preprocessing.inputs.items()]
        if self.masked:
            inputs.append((MASKS_INPUT, th.ones(_EXAMPLE_ROWS, policy.layout.mask_length, dtype=th.bool)))
        if policy.recurrent:
            inputs += [
                (name, th.zeros(policy.n_lstm_layers, _EXAMPLE_ROWS, policy.lstm_hidden_size)) for name in MEMORY_INPUTS
            ]
        return inputs + [(part_name("frames", path), _example(space)) for path, space in self.preprocessing.frames.items()]

    def output_names(self) -> list[str]:
        actions = [part_name("action", path) for path in self.policy.layout.leaves]
        memory = MEMORY_INPUTS if self.policy.recurrent else ()
        frames = [part_name("frames", path) for path in self.preprocessing.frames]
        return [*actions, "probabilities", *(f"next_{name}" for name in (*memory, *frames))]

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        policy, layout, named = self.policy, self.policy.layout, dict(zip(self.input_names, inputs, strict=True))
        batch, frames, valid = self._observe(named)
        obs = batch if isinstance(policy.observation_space, spaces.Dict) else batch[""]
        states: tuple[th.Tensor, ...] = ()
        legal = layout.legal(named[MASKS_INPUT]) if self.masked else None
        if legal is not None:
            valid = valid & _throughout(~layout.stranded(legal))
        if policy.reads_observation_masks:
            legal = legal_in_observation(layout, batch[MASK_KEY], policy.observation_space)
        if policy.recurrent:
            memory = th.stack([named[name] for name in MEMORY_INPUTS]).permute(2, 0, 1, 3)
            valid = valid & _throughout(memory.isfinite())
            features, following = policy.advance(obs, memory)
            scores = policy.scores_from(features)
            states = where_rows(valid, following, math.nan).permute(1, 2, 0, 3).unbind()
        else:
            scores = policy.scores(obs)
        valid = valid & _throughout(scores < math.inf)  # a huge input can overflow on the way
        distribution = policy.distribution_from(scores, legal)
        probabilities, actions = distribution.probabilities.float(), distribution.mode()
        if self.overridden:
            probabilities, actions = policy.get_distribution(obs).probabilities.float(), policy._predict(obs, True)
        valid = valid & _throughout(probabilities.isfinite())
        parts = [_or_no_action(valid, part, layout.leaves[path]) for path, part in by_path(actions, layout.leaves).items()]
        return *parts, where_rows(valid, layout.flatten(probabilities), math.nan), *states, *frames

    def _observe(self, named: dict[str, th.Tensor]) -> tuple[dict[str, th.Tensor], list[th.Tensor], th.Tensor]:
        """The policy's observations, the next frames, and the rows whose inputs ``predict`` would accept."""
        inputs, stacked = self.preprocessing.inputs, self.preprocessing.frames
        batch = {path: named[input_name(path)] for path in inputs}
        frames = {path: named[part_name("frames", path)] for path in stacked}
        checks = [_accepted(batch[path], inputs[path]) for path in batch] + [_accepted(frames[p], stacked[p]) for p in frames]
        valid = _throughout(th.stack(checks, 1))
        # The other rows go on with harmless values: an index that is made from NaN would fail the whole batch.
        batch, frames = self.preprocessing(
            {path: _harmless(valid, value, inputs[path]) for path, value in batch.items()},
            {path: _harmless(valid, value, stacked[path]) for path, value in frames.items()},
        )
        return batch, [where_rows(valid, f, math.nan) if f.is_floating_point() else f for f in frames.values()], valid


def _example(space: spaces.Space) -> th.Tensor:
    return th.as_tensor(np.stack([deepcopy(space).sample()] * _EXAMPLE_ROWS))


def _throughout(flags: th.Tensor) -> th.Tensor:
    """Whether all of a row's flags are true."""
    return (~flags).unsqueeze(-1).flatten(1).float().sum(1) == 0


def _accepted(values: th.Tensor, space: spaces.Space) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = map(th.as_tensor, categories(space))
        offsets = values.long().reshape(-1, len(sizes)) - starts
        return _throughout((offsets >= 0) & (offsets < sizes))
    return (
        _throughout(values.float().isfinite())
        if values.is_floating_point()
        else values.new_ones(values.shape[0], dtype=th.bool)
    )


def _harmless(valid: th.Tensor, values: th.Tensor, space: spaces.Space) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return where_rows(valid, values.long(), th.as_tensor(np.asarray(space.start)).long()).to(values.dtype)
    return where_rows(valid, values, 0.0) if values.is_floating_point() else values


def _or_no_action(valid: th.Tensor, actions: th.Tensor, space: Any) -> th.Tensor:
    """Rows that are not valid get NaN. An integer cannot, so a choice is no action at all, and an amount is neutral."""
    if actions.is_floating_point():
        return where_rows(valid, actions, math.nan)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        limits = th.iinfo(actions.dtype)
        stand_in: Any = limits.min or limits.max
    else:
        stand_in = (space.low.astype(np.int64) + space.high.astype(np.int64)) // 2 if isinstance(space, spaces.Box) else 0
    return where_rows(valid, actions.long(), th.as_tensor(stand_in)).to(actions.dtype)


def _overrides_to_trace(model: MirrorDescentAlgorithm, masked: bool) -> list[str]:
    """The user's own methods between scores and actions. Those that the graph cannot call are refused."""
    policy, owner = model.policy, type(model.policy).__name__
    traced = [f"{owner}.{name}" for name in _TRACED_OVERRIDES if overrides(policy, name)]
    refused = [f"{owner}.{name}" for name in _REFUSED_OVERRIDES if overrides(policy, name)]
    refused += [f"{type(model).__name__}.predict"] * overrides(model, "predict") + [f"a forward hook on {owner}"] * has_hooks(
        policy
    )
    if masked or policy.recurrent:
        refused += traced
    if refused:
        exported = "scores_from" if policy.recurrent else "scores or choose"
        raise ValueError(
            f"The graph cannot hold {refused[0]}, and would act differently from the agent without it. "
            f"Move the change into the policy's {exported}, which it does hold"
        )
    return traced


def trained_normalized(model: MirrorDescentAlgorithm) -> bool:
    """Whether it learned from observations that a ``VecNormalize`` had scaled."""
    return model._trained_normalized


def _own_statistics(model: MirrorDescentAlgorithm) -> list[VecNormalize]:
    found = [wrapper for wrapper in wrappers_of(model.get_env()) if isinstance(wrapper, VecNormalize) and wrapper.norm_obs]
    # A loaded model may have been given a new VecNormalize, which has seen nothing.
    seen = [moments.count >= 1 for normalizer in found for moments in moments_of(normalizer).values()]
    if trained_normalized(model) and not any(seen):
        raise ValueError(f"This model was trained under VecNormalize, whose statistics it does not hold. {_GIVE_STATISTICS}")
    return found


def _preprocessing(model: MirrorDescentAlgorithm, vec_normalize: Any, raw_observations: bool) -> Preprocessing:
    env = model.get_env()
    if raw_observations:
        if env is None or vec_normalize is not None:
            raise ValueError(
                "raw_observations=True builds in the wrappers of the model's env: give it one, and no vec_normalize"
            )
        _own_statistics(model)
        return of_wrappers(env)
    normalizers: list[VecNormalize] = []
    if vec_normalize is None and (normalizers := _own_statistics(model)):
        wrappers = wrappers_of(env)
        refuse_unknown_wrappers(wrappers[wrappers.index(normalizers[0]) :], "If it does not, pass the env as vec_normalize")
    elif vec_normalize is not None and vec_normalize is not False:
        normalizers = [wrapper for wrapper in wrappers_of(vec_normalize) if isinstance(wrapper, VecNormalize)]
        if not normalizers:
            raise TypeError(f"vec_normalize must be a VecNormalize, an env that holds one, or False; got {vec_normalize!r}")
    return of_statistics(model.observation_space, normalizers)


def export_onnx(
    model: MirrorDescentAlgorithm,
    path: str | Path,
    vec_normalize: VecEnv | Literal[False] | None = None,
    *,
    raw_observations: bool = False,
) -> None:
    """Write the greedy policy, with a free batch size.

    The inputs are ``observation`` (or one for each Dict key), in the shape and dtype of ``model.observation_space``,
    and boolean ``action_masks`` if the model was trained with masks. The outputs are ``action`` and ``probabilities``.
    A recurrent policy also takes ``hidden`` and ``cell``, and gives ``next_hidden`` and ``next_cell``.
    A row with NaN or infinity in any input gives NaN probabilities and NaN Box actions.

    :param vec_normalize: the statistics to build in. None takes those of the model's env. With False, the graph takes
        normalised observations, as ``predict`` does
    :param raw_observations: build in all VecEnv wrappers of the model's env, so that the graph takes single
        observations of the env inside them. For a frame stack it also takes ``frames``, and gives ``next_frames``
    """
    require("onnxscript", "export")
    if not isinstance(model, MirrorDescentAlgorithm):
        raise TypeError(f"export_onnx takes an AMPO, MDPO or NPGLogLinear model; got {type(model).__name__}")
    graph = _Graph(model, _preprocessing(model, vec_normalize, raw_observations))
    names = [*graph.input_names, *graph.output_names()]
    if clashes := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The observation key {clashes[0]!r} is also the name of one of the graph's own tensors: rename it")
    try:
        _write(graph, Path(path))
    except th.onnx.OnnxExporterError as error:
        culprit = " or ".join(graph.overridden) or type(model.policy).__name__
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch cannot turn {culprit} into a graph: {cause}") from error


def _write(graph: _Graph, path: Path) -> None:
    batch_axes = [int(graph.policy.recurrent and name in MEMORY_INPUTS) for name in graph.input_names]
    with th.no_grad(), atomic_path(path) as temporary:
        th.onnx.export(
            graph.eval(),
            tuple(example for _, example in graph.examples),
            temporary,
            input_names=graph.input_names,
            output_names=graph.output_names(),
            dynamic_shapes=(tuple({axis: th.export.Dim.DYNAMIC} for axis in batch_axes),),
            dynamo=True,  # the default only from torch 2.9
            external_data=False,
            verbose=False,
        )

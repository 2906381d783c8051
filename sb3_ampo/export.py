"""A trained policy as one ONNX graph: preprocessing, features, scores and projection."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_ampo.common.agent import MirrorDescentAlgorithm
from sb3_ampo.common.saving import atomic_path
from sb3_ampo.extras import require
from sb3_ampo.spaces.masks import MASK_KEY, legal_in_observation
from sb3_ampo.spaces.observations import leaf_spaces
from sb3_ampo.spaces.structure import by_path

_SINGLE_INPUT = "observation"
_STATES = ("hidden", "cell")
_EXAMPLE_ROWS = 2


class _Graph(nn.Module):
    def __init__(self, model: MirrorDescentAlgorithm, normalizer: VecNormalize | None) -> None:
        super().__init__()
        self.policy: Any = deepcopy(model.policy).cpu().eval()
        self.masked = bool(self.policy.trained_with_masks) and not self.policy.reads_observation_masks
        self.keyed = isinstance(model.observation_space, spaces.Dict)
        self.spaces = leaf_spaces(model.observation_space) if self.keyed else {_SINGLE_INPUT: model.observation_space}
        self.statistics, self.limit = {}, math.inf
        if normalizer is not None and normalizer.norm_obs:
            moments: Any = normalizer.obs_rms if self.keyed else {_SINGLE_INPUT: normalizer.obs_rms}
            self.statistics = {
                name: (th.as_tensor(m.mean), th.as_tensor(np.sqrt(m.var + normalizer.epsilon))) for name, m in moments.items()
            }
            self.limit = normalizer.clip_obs

    def own_inputs(self) -> dict[str, th.Tensor]:
        """Examples of the inputs that follow the observation's. A batch of one would be taken for a constant."""
        policy, inputs = self.policy, {}
        if self.masked:
            inputs["action_masks"] = th.ones(_EXAMPLE_ROWS, policy.layout.mask_length, dtype=th.bool)
        if policy.recurrent:
            inputs |= {name: th.zeros(policy.n_lstm_layers, _EXAMPLE_ROWS, policy.lstm_hidden_size) for name in _STATES}
        return inputs

    def output_names(self) -> list[str]:
        actions = [f"action/{path}" if path else "action" for path in self.policy.layout.leaves]
        return [*actions, "probabilities", *(f"next_{name}" for name in _STATES if self.policy.recurrent)]

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        policy, layout, named = self.policy, self.policy.layout, dict(zip(self.spaces, inputs, strict=False))
        legal = layout.legal(inputs[len(self.spaces)]) if self.masked else None
        if policy.reads_observation_masks:
            legal = legal_in_observation(layout, named[MASK_KEY], policy.observation_space)
        for name, (mean, deviation) in self.statistics.items():
            named[name] = ((named[name] - mean) / deviation).clamp(-self.limit, self.limit).float()
        obs, states = named if self.keyed else named[_SINGLE_INPUT], ()
        if policy.recurrent:
            features, following = policy.advance(obs, th.stack(inputs[-2:]).permute(2, 0, 1, 3))
            scores, states = policy.scores_from(features), following.permute(1, 2, 0, 3).unbind()
        else:
            scores = policy.scores(obs)
        if (legal := policy.legal_or_padding(legal)) is not None:
            scores = th.where(legal, scores, -math.inf)
        probabilities = layout.each(policy.mirror_map.solve, scores)[0].float()
        actions = layout.to_env(layout.pick(lambda table: policy.choose(table, deterministic=True), probabilities))
        return *by_path(actions, layout.leaves).values(), layout.flatten(probabilities), *states


def export_onnx(model: MirrorDescentAlgorithm, path: str | Path, vec_normalize: VecNormalize | None = None) -> None:
    """Write the greedy policy, with a free batch size.

    The inputs are ``observation`` (or one for each Dict key), in the shape and dtype of ``model.observation_space``,
    and boolean ``action_masks`` if the model was trained with masks. The outputs are ``action`` and ``probabilities``.
    A recurrent policy also takes ``hidden`` and ``cell``, and gives ``next_hidden`` and ``next_cell``.

    :param vec_normalize: statistics to build into the graph, which then takes raw observations. Without them it takes
        what ``predict`` takes
    """
    require("onnxscript", "export")
    if not isinstance(model, MirrorDescentAlgorithm):
        raise TypeError(f"export_onnx takes an AMPO, MDPO or NPGLogLinear model; got {type(model).__name__}")
    graph = _Graph(model, vec_normalize)
    examples = [th.as_tensor(np.stack([deepcopy(space).sample()] * _EXAMPLE_ROWS)) for space in graph.spaces.values()]
    examples, names, outputs = (
        [*examples, *graph.own_inputs().values()],
        [*graph.spaces, *graph.own_inputs()],
        graph.output_names(),
    )
    if clashes := [name for name in names if name in outputs or names.count(name) > 1]:
        raise ValueError(f"The observation key {clashes[0]!r} is also the name of one of the graph's own tensors: rename it")
    batch_axes = [0] * len(graph.spaces) + [int(name in _STATES) for name in graph.own_inputs()]
    with th.no_grad(), atomic_path(Path(path)) as temporary:
        th.onnx.export(
            graph.eval(),
            tuple(examples),
            temporary,
            input_names=names,
            output_names=outputs,
            dynamic_shapes=(tuple({axis: th.export.Dim.DYNAMIC} for axis in batch_axes),),
            dynamo=True,  # the default only from torch 2.9
            external_data=False,
            verbose=False,
        )

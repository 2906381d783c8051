"""The perceptron behind both the scores and the critic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ampo.spaces.encoders import Drift

_NUMPY_ACTIVATIONS: dict[type[nn.Module], Callable[[np.ndarray], np.ndarray]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: partial(np.maximum, np.float32(0)),
}


class ScaledMlp(nn.Module):
    """A perceptron whose outputs are ``scale * forward(x) + offset``, so that it learns numbers near 1 in any unit.

    ``scale`` is one number, or one for each output.
    """

    scale: th.Tensor
    offset: th.Tensor
    dropout: Callable[[th.Tensor], th.Tensor] | None = None  # gives the factors for a hidden linear layer's outputs

    def __init__(
        self, n_inputs: int, n_outputs: int, widths: list[int], activation: type[nn.Module], layer_norm: bool
    ) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            *create_mlp(n_inputs, 0, widths, activation, post_linear_modules=[nn.LayerNorm] if layer_norm else None)
        )
        # Zero outputs make the first policy uniform, and the first advantages exactly zero in any unit.
        self.head = nn.Linear(widths[-1] if widths else n_inputs, n_outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("scale", th.ones(()))
        self.register_buffer("offset", th.zeros(n_outputs))

    def forward(self, features: th.Tensor) -> th.Tensor:
        if self.dropout is None:
            return self.head(self.hidden(features))
        for layer in self.hidden:
            features = layer(features)
            if isinstance(layer, nn.Linear):
                features = features * self.dropout(features)
        return self.head(features)

    @contextmanager
    def dropping(self, share: float, rng: np.random.Generator) -> Iterator[None]:
        """Inside, this share of the hidden units is dropped in each row, ahead of any normalisation (Hiraoka et al., 2022)."""
        self.dropout = partial(_dropout_factors, share, rng) if share else None
        try:
            yield
        finally:
            self.dropout = None

    def outputs(self, features: th.Tensor) -> th.Tensor:
        return self(features) * self.scale + self.offset

    @th.no_grad()
    def rescale(self, scale: th.Tensor | float, offset: th.Tensor, preserve: bool = True) -> None:
        """Change the unit and keep the outputs, as PopArt does (van Hasselt et al., 2016)."""
        if preserve:
            self.head.weight *= (self.scale / scale).reshape(-1, 1)
            self.head.bias.copy_((self.head.bias * self.scale + (self.offset - offset)) / scale)
        self.scale.copy_(th.as_tensor(scale))
        self.offset.copy_(offset)

    @property
    def first_layer(self) -> Any:
        return self.hidden[0] if len(self.hidden) else self.head

    @property
    def is_blank(self) -> bool:
        """Whether the outputs do not depend on the inputs yet."""
        return not self.head.weight.any()

    def to_numpy(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """``outputs`` without torch's cost per call, or None for a layer that NumPy lacks. It shares the weights' memory."""
        linears: list[Any] = [*list(self.hidden)[::2], self.head]
        activations = [_NUMPY_ACTIVATIONS.get(type(m)) for m in list(self.hidden)[1::2]]
        plain = all(type(layer) is nn.Linear and layer.bias is not None for layer in linears)
        if not plain or None in activations or len(self.hidden) % 2:
            return None
        *hidden, (head_weight, head_bias) = [(_view(layer.weight).T, _view(layer.bias)[None]) for layer in linears]
        layers = [(*layer, activation) for layer, activation in zip(hidden, activations, strict=True) if activation]
        scale, offset = _view(self.scale), _view(self.offset)[None]

        def outputs(features: np.ndarray) -> np.ndarray:
            for weight, bias, activation in layers:
                features = activation(features.dot(weight) + bias)
            return (features.dot(head_weight) + head_bias) * scale + offset

        return outputs


@th.no_grad()
def absorb(weight: th.Tensor, bias: th.Tensor, drift: Drift) -> None:
    """Keep a linear layer's outputs as they were, after its first inputs have drifted."""
    columns = weight[:, : len(drift.ratio)]
    bias += columns @ drift.shift
    columns *= drift.ratio


def _dropout_factors(share: float, rng: np.random.Generator, like: th.Tensor) -> th.Tensor:
    """A Poisson number of hits leaves each entry an independent chance, and takes far fewer draws than one for each."""
    hits = rng.integers(like.numel(), size=rng.poisson(-like.numel() * math.log1p(-share)))
    return like.new_full(like.shape, 1 / (1 - share)).put_(th.as_tensor(hits, device=like.device), like.new_zeros(len(hits)))


def _view(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().numpy()

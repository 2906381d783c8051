"""The first weights: orthogonal ones, and in an extractor then fitted to the inputs that it really gets."""

import math
from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn

_GAIN = math.sqrt(2)
_BIAS_SPREAD = 0.1
_TANH_SPREAD = 8
_MOST_GROWTH = 255.0  # what dividing by 255 takes from an image of small codes
_ROUNDING = 1e-5


def initialise(module: nn.Module) -> None:
    """SB3's orthogonal weights, but random biases: with zero ones, every ReLU is dead on an all-zero observation."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, _GAIN)
        if module.bias is not None:
            nn.init.normal_(module.bias, std=_BIAS_SPREAD)


@th.no_grad()
def spread_out(layer: nn.Linear) -> None:
    """Move tanh units apart. With small biases all turn at the mean input, and can hardly form an even function."""
    layer.bias.mul_(_TANH_SPREAD)


@th.no_grad()
def calibrate(modules: list[nn.Module], run: Callable[[], Any]) -> None:
    """Shift and widen each untrained layer, until its outputs during ``run`` have a mean of 0 and a deviation of 1.

    Where the inputs differ little, a unit is on or off for all states alike, and one gradient step can switch it off for good.
    """
    hooks: dict[nn.Module, Any] = {}

    def standardise(layer: Any, _inputs: Any, outputs: th.Tensor) -> th.Tensor:
        hooks[layer].remove()  # it may be called again
        axis = -3 if isinstance(layer, nn.Conv2d) else -1
        rows = outputs.movedim(axis, -1)
        mean = rows.reshape(-1, rows.shape[-1]).mean(0) * (layer.bias is not None)
        deviation = (rows - mean).square().mean().sqrt().item()
        if not _ROUNDING * mean.abs().max() < deviation < math.inf:
            return outputs
        growth = min(max(1 / deviation, 1), _MOST_GROWTH)  # smaller weights would be lost in the optimizer's steps
        layer.weight.mul_(growth)
        if layer.bias is not None:
            layer.bias.sub_(mean).mul_(growth)
        return growth * (rows - mean).movedim(-1, axis)

    for layer in filter(_is_untrained, nn.ModuleList(modules).modules()):
        hooks[layer] = layer.register_forward_hook(standardise)
    try:
        if hooks:
            run()
    finally:
        for hook in hooks.values():
            hook.remove()


def _is_untrained(layer: Any) -> bool:
    """Whether it is as ``initialise`` left it, and not frozen. Weights that have learned are no longer orthogonal."""
    if not (type(layer) in (nn.Linear, nn.Conv2d) and all(weight.requires_grad for weight in layer.parameters())):
        return False
    matrix = layer.weight.flatten(1)
    lengths = matrix.norm(dim=int(len(matrix) <= matrix.shape[1]))
    return bool((lengths - _GAIN).abs().max() < _ROUNDING)

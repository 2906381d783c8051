"""Gradients of a stock perceptron, without autograd. At these sizes its bookkeeping costs as much as the arithmetic."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn

from sb3_ampo.common.overrides import is_stock, watches_gradients
from sb3_ampo.learning.networks import ScaledMlp

Error = Callable[..., tuple[th.Tensor, th.Tensor]]
"""From a network's outputs and a minibatch's other columns, to a loss and its gradient in those outputs."""

# A layer gives its outputs, and a function that takes their gradient, fills in its weights' and returns its inputs'.
_Pass = tuple[th.Tensor, Callable[[th.Tensor], Any]]
_Layer = Callable[[th.Tensor], _Pass]
_THIN = 16  # a product with fewer columns is up to three times as fast when transposed


def _linear(layer: Any, is_first: bool) -> _Layer:
    weight, transposed, bias, is_thin = layer.weight, layer.weight.detach().T, layer.bias, layer.in_features < _THIN

    def forward(inputs: th.Tensor) -> _Pass:
        def backward(gradient: th.Tensor) -> th.Tensor | None:
            if is_thin:
                weight.grad.copy_(inputs.t().mm(gradient).t())
            else:
                th.mm(gradient.t(), inputs, out=weight.grad)
            th.sum(gradient, 0, out=bias.grad)
            return None if is_first else gradient.mm(weight)

        return th.addmm(bias, inputs, transposed), backward

    return forward


def _layer_norm(layer: Any) -> _Layer:
    shape, weight, bias = layer.normalized_shape, layer.weight, layer.bias

    def forward(inputs: th.Tensor) -> _Pass:
        outputs, *moments = th.native_layer_norm(inputs, shape, weight, bias, layer.eps)

        def backward(gradient: th.Tensor) -> th.Tensor:
            gradients = th.ops.aten.native_layer_norm_backward.default(
                gradient, inputs, shape, *moments, weight, bias, [True] * 3
            )
            weight.grad.copy_(gradients[1])
            bias.grad.copy_(gradients[2])
            return gradients[0]

        return outputs, backward

    return forward


def _relu(inputs: th.Tensor) -> _Pass:
    outputs = inputs.relu_()
    return outputs, lambda gradient: th.ops.aten.threshold_backward.default(gradient, outputs, 0)


def _tanh(inputs: th.Tensor) -> _Pass:
    outputs = inputs.tanh_()
    return outputs, lambda gradient: th.ops.aten.tanh_backward.default(gradient, outputs)


def _dropout(draw: Callable[[th.Tensor], th.Tensor]) -> _Layer:
    def forward(inputs: th.Tensor) -> _Pass:
        factors = draw(inputs)
        return inputs.mul_(factors), lambda gradient: gradient.mul_(factors)

    return forward


_WEIGHTED = (nn.Linear, nn.LayerNorm)
_ACTIVATIONS: dict[type, _Layer] = {nn.ReLU: _relu, nn.Tanh: _tanh}


def can_backprop(network: ScaledMlp) -> bool:
    """Whether ``Backprop`` does to this network all that autograd would."""
    layers: list[Any] = [*network.hidden, network.head]
    if type(layers[0]) is not nn.Linear or not all(type(layer) in (*_WEIGHTED, *_ACTIVATIONS) for layer in layers):
        return False
    # A weight and a bias for each layer: none is missing, frozen or tied to another.
    n_trained = sum(weight.requires_grad for weight in network.parameters())
    complete = n_trained == 2 * sum(type(layer) in _WEIGHTED for layer in layers)
    return complete and is_stock(network) and not watches_gradients(network)


class Backprop:
    """Writes gradients into each weight's ``grad``, which it makes once. Call it with autograd switched off."""

    def __init__(self, network: ScaledMlp) -> None:
        for weight in network.parameters():
            weight.grad = th.zeros_like(weight)
        self.layers: list[_Layer] = []
        for layer in (*network.hidden, network.head):
            if type(layer) is not nn.Linear:
                self.layers.append(_ACTIVATIONS.get(type(layer)) or _layer_norm(layer))
                continue
            self.layers.append(_linear(layer, is_first=not self.layers))
            if network.dropout is not None and layer is not network.head:
                self.layers.append(_dropout(network.dropout))

    def __call__(self, error: Error, inputs: th.Tensor, *columns: th.Tensor) -> th.Tensor:
        """The loss that ``error`` gives for the network's outputs."""
        backwards = []
        for layer in self.layers:
            inputs, backward = layer(inputs)
            backwards.append(backward)
        loss, gradient = error(inputs, *columns)
        for backward in reversed(backwards):
            gradient = backward(gradient)
        return loss


def weighted_error(outputs: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The mean of weights · (outputs − targets)²."""
    errors = outputs - targets
    gradient = errors * weights * (2 / errors.numel())
    return gradient.ravel().dot(errors.ravel()) / 2, gradient


def readout_error(outputs: th.Tensor, readout: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The mean over rows of (outputs · readout − targets)²."""
    errors = (outputs * readout).sum(1) - targets
    slopes = errors * (2 / errors.numel())
    return slopes.dot(errors) / 2, slopes.unsqueeze(1) * readout

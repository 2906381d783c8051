"""The policy that acts as a running average of the iterates, in which the noise of their fits cancels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn

from sb3_ampo.learning.networks import ScaledMlp


class Averaging(nn.Module):
    """Between updates the network holds the average, so that whatever reads or sets the policy meets the one that acts."""

    lead: th.Tensor  # the iterate's weights less the average's

    def __init__(self, network: ScaledMlp) -> None:
        super().__init__()
        self.register_buffer("lead", th.zeros_like(_read(network)))

    @contextmanager
    def iterate(self, network: ScaledMlp, kept: float) -> Iterator[None]:
        """Inside, the network holds the iterate. Afterwards the average has moved toward it, but for a share ``kept``."""
        if kept == 1 or (kept == 0 and not self.lead.any()):
            yield
            return
        average = _read(network)
        _write(network, average + self.lead)
        yield
        iterate = _read(network)
        self.lead.copy_(kept * (iterate - average))
        _write(network, iterate - self.lead)


def _units(network: ScaledMlp) -> list[tuple[th.Tensor, th.Tensor | float]]:
    """Each weight, and the factor that frees it from the network's unit, which a fit may change."""
    head = [(network.head.weight, network.scale.reshape(-1, 1)), (network.head.bias, network.scale)]
    return [*((weight, 1.0) for weight in network.hidden.parameters()), *head]


@th.no_grad()
def _read(network: ScaledMlp) -> th.Tensor:
    return th.cat([(weight * unit).ravel() for weight, unit in _units(network)])


@th.no_grad()
def _write(network: ScaledMlp, vector: th.Tensor) -> None:
    units = _units(network)
    for (weight, unit), part in zip(units, vector.split([weight.numel() for weight, _ in units]), strict=True):
        weight.copy_(part.reshape(weight.shape) / unit)

"""The policy that acts as a running average of the iterates, in which the noise of their fits cancels."""

from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_ampo.learning.networks import ScaledMlp

Weights = dict[str, np.ndarray]


def read_weights(network: ScaledMlp) -> Weights:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def write_weights(network: ScaledMlp, weights: Weights) -> None:
    network.load_state_dict({name: th.as_tensor(array) for name, array in weights.items()})


@dataclass(frozen=True)
class Iterates:
    """Between updates the network holds the ``average``, so that whatever reads the policy sees the one that acts."""

    latest: Weights
    average: Weights

    def belong_to(self, weights: Weights) -> bool:
        """False once somebody else has set the weights, which are then the place to go on from."""
        return all(np.array_equal(array, self.average.get(name, ())) for name, array in weights.items())


@th.no_grad()
def average_into(network: ScaledMlp, earlier: Weights, kept: float) -> Iterates:
    """Replace the network's weights, the latest iterate, by their average with a share ``kept`` of the earlier ones."""
    latest, unit = read_weights(network), (network.scale.item(), network.offset.clone())
    write_weights(network, earlier)
    network.rescale(*unit)
    for name, weight in network.named_parameters():
        weight.lerp_(weight.new_tensor(latest[name]), 1 - kept)
    return Iterates(latest, read_weights(network))

"""Running statistics of observations, kept in buffers so that they are saved and exported with a policy."""

import torch as th
from torch import nn

from sb3_ampo.arrays import Array, cast


class RunningMoments(nn.Module):
    """The mean and spread of every observation seen so far. It is the identity until the first ``update``."""

    n_seen: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    gain: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("n_seen", th.zeros(()))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.zeros(shape))
        self.register_buffer("gain", th.ones(shape))

    def update(self, observations: th.Tensor) -> None:
        batch = observations.double().reshape(-1, *self.shape)
        self.n_seen += len(batch)
        share = len(batch) / self.n_seen
        offset = batch.mean(0) - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * offset**2) + share * batch.var(0, correction=0))
        self.mean += share * offset
        # An entry that has never varied keeps its own unit, whatever rounding says of its variance.
        varies = self.variance > (1e-6 * self.mean) ** 2
        self.gain.copy_(th.where(varies, self.variance.rsqrt(), 1.0))

    def centre(self, observations: Array) -> Array:
        return cast(observations, "float32").reshape(-1, *self.shape) - self.mean

    def standardise(self, observations: Array) -> Array:
        return self.centre(observations) * self.gain

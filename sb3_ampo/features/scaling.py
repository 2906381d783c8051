"""Running statistics of observations, kept in buffers so that they are saved and exported with a policy."""

import torch as th
from torch import nn

from sb3_ampo.arrays import Array, cast, clip, namespace

_OUTLIER_DEVIATIONS = 20.0
_USUAL_SHARE = 0.9
_PLACEHOLDER_DEVIATIONS = 100.0


def with_log_tails(values: Array, knee: Array | float, slope: Array | float = 1.0) -> Array:
    """The identity within ±``knee``, and a logarithm beyond: different values stay different, and all stay small."""
    inner = clip(values, -knee, knee)
    return inner + slope * namespace(values).arcsinh(values - inner)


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

    def update(self, observations: th.Tensor) -> th.Tensor:
        """Add a batch, and give it as it was counted."""
        batch = self._without_outliers(observations.double().reshape(-1, *self.shape))
        self.n_seen += len(batch)
        share = len(batch) / self.n_seen
        offset = batch.mean(0) - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * offset**2) + share * batch.var(0, correction=0))
        self.mean += share * offset
        # An entry that has never varied keeps its own unit, whatever rounding says of its variance.
        varies = self.variance > (1e-6 * self.mean) ** 2
        self.gain.copy_(th.where(varies, self.variance.rsqrt(), 1.0))
        return batch

    def _without_outliers(self, batch: th.Tensor) -> th.Tensor:
        """Cut the few values that lie far beyond both the rest of the batch and all that came before."""
        usual = self.variance.clamp(min=0).sqrt()
        if ((batch - self.mean).abs() <= _OUTLIER_DEVIATIONS * usual).all():
            return batch
        batch = _without_placeholders(batch, usual)
        middle = self.mean if self.n_seen >= 1 else batch.median(0).values
        if len(batch) > 1:
            usual = usual.maximum((batch - middle).abs().kthvalue(int(_USUAL_SHARE * len(batch)), 0).values)
        limit = _OUTLIER_DEVIATIONS * th.where(usual > 0, usual, 1.0)
        return batch.clamp(middle - limit, middle + limit)

    def standardise(self, observations: Array) -> Array:
        return (cast(observations, "float32").reshape(-1, *self.shape) - self.mean) * self.gain


def _without_placeholders(batch: th.Tensor, deviation: th.Tensor) -> th.Tensor:
    """Put the median for a value such as −9999: one that recurs exactly, far from a majority that varies.

    Cutting would not do. Each batch would widen the deviation, and with it the next cut, until the real values were all alike.
    """
    for extreme in batch.aminmax(dim=0):
        hits = batch == extreme
        rest = batch.masked_fill(hits, th.nan)
        middle = rest.nanmedian(0).values
        spread = (rest - middle).abs().nanmedian(0).values
        far = (extreme - middle).abs() > _PLACEHOLDER_DEVIATIONS * deviation.maximum(2 * spread)
        batch = th.where(hits & far & (spread > 0) & (hits.sum(0) > 1) & (2 * hits.sum(0) < len(batch)), middle, batch)
    return batch

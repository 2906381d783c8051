"""A convolutional features extractor for grids too small for SB3's NatureCNN."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ampo.parsing import integer

_KERNEL = 3
_MAX_WEIGHTS = 100_000_000


class GridExtractor(BaseFeaturesExtractor):
    """One 3×3 convolution and one dense layer, for a three-dimensional observation such as MinAtar's (10, 10, C).

    :param channels_last: where the channels are. None picks the axis that is not part of the square, or else the shorter end
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 128, n_filters: int = 16, channels_last: bool | None = None
    ) -> None:
        super().__init__(observation_space, integer("features_dim", features_dim))
        shape = observation_space.shape or ()
        if len(shape) != 3:
            raise ValueError(f"A CNN needs observations with three axes; got {observation_space}. Use MlpPolicy")
        if channels_last is None:
            channels_last = shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0])
        self.channels_last = channels_last
        channels, height, width = (shape[2], *shape[:2]) if channels_last else shape
        kernel = (min(_KERNEL, height), min(_KERNEL, width))
        n_outputs = integer("n_filters", n_filters) * (height - kernel[0] + 1) * (width - kernel[1] + 1)
        if n_outputs * features_dim > _MAX_WEIGHTS:
            raise ValueError(f"GridExtractor would need {n_outputs * features_dim:,} weights; the limit is {_MAX_WEIGHTS:,}")
        self.convolution = nn.Conv2d(channels, n_filters, kernel)
        self.dense = nn.Linear(n_outputs, features_dim)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        planes = observations.permute(0, 3, 1, 2) if self.channels_last else observations
        # Flattened channels last, which is how the convolution leaves such grids in memory.
        return self.dense(self.convolution(planes).permute(0, 2, 3, 1).relu().flatten(1)).relu()

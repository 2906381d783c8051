"""Convolutional features extractors: what SB3's NatureCNN lacks, and others for what it refuses."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from sb3_ampo.parsing import flag, integer

NATURE_CNN_MIN_SIDE = 36
_KERNEL = 3
_LENGTH_IN_A_DICT = 3.0  # of a CNN's features before their ReLUs
_MAX_WEIGHTS = 100_000_000


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0])


def channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if has_channels_last(shape) else shape


def is_large_image(shape: tuple[int, ...]) -> bool:
    """Whether NatureCNN's convolutions fit into it."""
    return len(shape) == 3 and min(channels_first(shape)[1:]) >= NATURE_CNN_MIN_SIDE


def normalise_dense_layers(extractor: nn.Module) -> None:
    """Give each NatureCNN in it a layer norm before the last ReLUs, which keeps them alive. It adds no weights.

    Among a Dict's parts, its hundreds of features are also scaled down, or they would drown a state's few numbers.
    """
    for cnn in [part for part in extractor.modules() if isinstance(part, NatureCNN)]:
        cnn.linear.insert(1, nn.LayerNorm(cnn.features_dim, elementwise_affine=False))
        if cnn is not extractor:
            cnn.linear.append(_Factor(_LENGTH_IN_A_DICT / cnn.features_dim**0.5))


class _Factor(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self.factor * features


class ImageExtractor(NatureCNN):
    """NatureCNN for images that are scaled already, in any dtype, with their channels at either end.

    :param normalized_image: what NatureCNN needs to be told of such images. It is always so here
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 512, normalized_image: bool = True) -> None:
        shape = observation_space.shape or ()
        super().__init__(spaces.Box(0, 1, channels_first(shape)), features_dim, normalized_image=True)
        self.channels_last = has_channels_last(shape)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(observations.permute(0, 3, 1, 2) if self.channels_last else observations)


class GridExtractor(BaseFeaturesExtractor):
    """One 3×3 convolution and one dense layer, for a three-dimensional observation such as MinAtar's (10, 10, C).

    :param channels_last: where the channels are. None picks the axis that is not part of the square, or else the shorter end
    :param layer_norm: normalise the dense layer before its ReLU, so that a rare reward's large gradient cannot kill every unit
    :param normalized_image: NatureCNN's switch for images that are not bytes. This extractor takes those either way
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 128,
        n_filters: int = 16,
        channels_last: bool | None = None,
        layer_norm: bool = False,
        normalized_image: bool = True,
    ) -> None:
        super().__init__(observation_space, integer("features_dim", features_dim))
        shape = observation_space.shape or ()
        if len(shape) != 3:
            raise ValueError(f"A CNN needs observations with three axes; got {observation_space}. Use MlpPolicy")
        if channels_last is None:
            channels_last = has_channels_last(shape)
        self.channels_last = channels_last
        channels, height, width = (shape[2], *shape[:2]) if channels_last else shape
        kernel = (min(_KERNEL, height), min(_KERNEL, width))
        n_outputs = integer("n_filters", n_filters) * (height - kernel[0] + 1) * (width - kernel[1] + 1)
        if n_outputs * features_dim > _MAX_WEIGHTS:
            raise ValueError(f"GridExtractor would need {n_outputs * features_dim:,} weights; the limit is {_MAX_WEIGHTS:,}")
        self.convolution = nn.Conv2d(channels, n_filters, kernel)
        self.dense = nn.Linear(n_outputs, features_dim)
        self.norm = nn.LayerNorm(features_dim, elementwise_affine=False) if flag("layer_norm", layer_norm) else nn.Identity()

    def forward(self, observations: th.Tensor) -> th.Tensor:
        planes = observations.permute(0, 3, 1, 2) if self.channels_last else observations
        # Flattened channels last, which is how the convolution leaves such grids in memory.
        return self.norm(self.dense(self.convolution(planes).permute(0, 2, 3, 1).relu().flatten(1))).relu()

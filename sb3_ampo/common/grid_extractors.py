"""The encoders of grids as features extractors, which PPO can use too."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ampo.arrays import is_recording
from sb3_ampo.common.extractors import GridExtractor, channels_first, has_channels_last
from sb3_ampo.parsing import flag
from sb3_ampo.spaces.encoders import CodeEncoder, PairEncoder

_MAX_CHANNELS = 128  # the flags grow with their square


class PairExtractor(BaseFeaturesExtractor):
    """A boolean grid's cells, and a flag for each two channels that are lit near each other somewhere. It has no weights."""

    def __init__(self, observation_space: spaces.Space) -> None:
        shape = _grid_shape("PairExtractor", observation_space)
        if isinstance(observation_space, spaces.Box) and (observation_space.low.min() < 0 or observation_space.high.max() > 1):
            raise ValueError(f"PairExtractor needs a grid of 0 and 1; got {observation_space}. CodeExtractor takes codes")
        if (n_channels := channels_first(shape)[0]) > _MAX_CHANNELS:
            raise ValueError(f"PairExtractor got {n_channels:,} channels; the limit is {_MAX_CHANNELS}")
        encoder = PairEncoder(shape)
        super().__init__(observation_space, encoder.shape[0])
        self.encoder = encoder

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.encoder(observations)


class CodeExtractor(GridExtractor):
    """``GridExtractor``, with its arguments, on one plane for each low value of each channel, which may be a code.

    :param normalize_images: as given to the policy, which then divides an image by 255 before it comes here
    """

    def __init__(self, observation_space: spaces.Space, normalize_images: bool = True, **kwargs: Any) -> None:
        shape = _grid_shape("CodeExtractor", observation_space)
        encoder = CodeEncoder(channels_first(shape))
        super().__init__(spaces.Box(0, 1, encoder.shape), channels_last=False, **kwargs)
        self.encoder, self.moves_channels = encoder, has_channels_last(shape)
        self.divided = flag("normalize_images", normalize_images) and is_image_space(observation_space)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        if self.divided and not is_recording() and observations.max() > 1:
            raise ValueError("The policy has normalize_images=False, so features_extractor_kwargs needs it too")
        values = (observations * 255).round() if self.divided else observations
        return super().forward(self.encoder(values.permute(0, 3, 1, 2) if self.moves_channels else values))


def _grid_shape(extractor: str, space: spaces.Space) -> tuple[int, ...]:
    if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3):
        raise ValueError(f"{extractor} needs observations with three axes; got {space}")
    return space.shape

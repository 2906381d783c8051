"""Features extractors as users write them: plain layers, which get PPO's inputs."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

_CONVOLUTIONS = {"image": [(32, 8, 4), (64, 4, 2)], "grid": [(16, 2, 1), (32, 2, 1), (64, 2, 1)], "vector": []}


class PlainExtractor(BaseFeaturesExtractor):
    """Convolutions and a dense layer. For an image and a grid, the sizes are those in SB3's and MiniGrid's guides."""

    def __init__(self, observation_space: spaces.Box, kind: str, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        self.layers, n_channels = nn.Sequential(), observation_space.shape[0]
        for n_filters, kernel, stride in _CONVOLUTIONS[kind]:
            self.layers.extend([nn.Conv2d(n_channels, n_filters, kernel, stride), nn.ReLU()])
            n_channels = n_filters
        n_inputs = self.layers(th.zeros(1, *observation_space.shape)).numel()
        self.layers.extend([nn.Flatten(), nn.Linear(n_inputs, features_dim), nn.ReLU()])

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)

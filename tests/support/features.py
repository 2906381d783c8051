"""A user's features."""

import torch as th

from sb3_ampo.features import StateFeatures


class Duplicated(StateFeatures):
    def __init__(self):
        super().__init__(6)

    def forward(self, observations):
        return th.cat([observations, observations, 0 * observations], 1)

"""Feature sets for log-linear policies."""

from sb3_ampo.features.base import Features, JointFeatures, StateFeatures
from sb3_ampo.features.builtin import make_features

__all__ = ["Features", "JointFeatures", "StateFeatures", "make_features"]

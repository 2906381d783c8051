"""Approximate Mirror Policy Optimization."""

from sb3_ampo.ampo.ampo import AMPO
from sb3_ampo.ampo.policies import AMPOPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["AMPO", "AMPOPolicy", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]

"""Mirror Descent Policy Optimization."""

from sb3_ampo.mdpo.mdpo import MDPO

__all__ = ["MDPO"]

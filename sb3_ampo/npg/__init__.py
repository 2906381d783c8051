"""Natural policy gradient with a log-linear policy."""

from sb3_ampo.npg.npg import NPGLogLinear
from sb3_ampo.npg.policies import LinearPolicy

__all__ = ["LinearPolicy", "NPGLogLinear"]

"""Policy mirror descent for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_ampo.ampo import AMPO
    from sb3_ampo.common.extractors import GridExtractor
    from sb3_ampo.common.grid_extractors import CodeExtractor, PairExtractor
    from sb3_ampo.mdpo import MDPO
    from sb3_ampo.npg import NPGLogLinear
    from sb3_ampo.spaces.structure import FlattenStructure
    from sb3_ampo.spaces.vector_envs import BatchedEnv

__version__ = "0.2.0"
__all__ = ["AMPO", "MDPO", "BatchedEnv", "CodeExtractor", "FlattenStructure", "GridExtractor", "NPGLogLinear", "PairExtractor"]

_HOMES = {
    "AMPO": "ampo",
    "MDPO": "mdpo",
    "NPGLogLinear": "npg",
    "GridExtractor": "common.extractors",
    "CodeExtractor": "common.grid_extractors",
    "PairExtractor": "common.grid_extractors",
    "BatchedEnv": "spaces.vector_envs",
    "FlattenStructure": "spaces.structure",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the mirror maps load without SB3, and AMPO without SciPy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Tuple and Dict spaces, at any depth, as one level of named leaves."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

COMPOSITE = (spaces.Tuple, spaces.Dict)


def named_leaves(space: spaces.Space, path: str = "") -> dict[str, Any]:
    """The plain spaces inside ``space``, under paths such as ``"arm/0"``."""
    if not isinstance(space, COMPOSITE):
        return {path: space}
    parts = [named_leaves(part, name) for name, part in _children(space.spaces, path)]
    leaves = {name: leaf for part in parts for name, leaf in part.items()}
    if len(leaves) < sum(map(len, parts)):
        raise ValueError(f"Two entries of {space} have the same path: rename the key that holds a '/'")
    return leaves


def by_path(value: Any, paths: Collection[str], path: str = "") -> dict[str, Any]:
    """A nested value's entries at ``paths``. A value that is flat already comes back as it is."""
    if path in paths or not isinstance(value, Mapping | tuple | list):
        return {path: value}
    return {key: leaf for name, part in _children(value, path) for key, leaf in by_path(part, paths, name).items()}


def nest(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    """Values in the order of ``named_leaves``, in the space's own form."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, leaves) for key, part in space.spaces.items()}
    return tuple(nest(part, leaves) for part in space.spaces) if isinstance(space, spaces.Tuple) else next(leaves)


def _children(parts: Any, path: str) -> list[tuple[str, Any]]:
    items = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    return [(f"{path}/{key}" if path else str(key), part) for key, part in items]


def is_nested(space: spaces.Space | None) -> bool:
    """Whether SB3 would refuse it as an observation space."""
    if isinstance(space, spaces.Dict):
        return any(isinstance(part, COMPOSITE) for part in space.spaces.values())
    return isinstance(space, spaces.Tuple)


def flat_space(space: spaces.Space) -> spaces.Space:
    return spaces.Dict(list(named_leaves(space).items())) if is_nested(space) else space


class FlattenStructure(gym.ObservationWrapper):
    """Tuple and nested observations as a flat Dict, which SB3's VecEnvs can hold. The agents add it themselves."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._paths = named_leaves(env.observation_space)
        self.observation_space = spaces.Dict(list(self._paths.items()))

    def observation(self, observation: Any) -> dict[str, Any]:
        return by_path(observation, self._paths)


class VecFlattenStructure(VecEnvWrapper):
    """``FlattenStructure`` for a VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        self._paths = named_leaves(venv.observation_space)
        super().__init__(venv, flat_space(venv.observation_space))

    def reset(self) -> dict[str, Any]:
        return by_path(self.venv.reset(), self._paths)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = by_path(infos[index]["terminal_observation"], self._paths)
        return by_path(observations, self._paths), rewards, dones, infos

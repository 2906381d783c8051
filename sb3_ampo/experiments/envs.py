"""Environments from an id and the env-side keys of a Zoo config."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_ampo.extras import require
from sb3_ampo.parsing import flag, integer
from sb3_ampo.spaces.adaptation import adapt_env

ENV_OPTIONS = ("n_envs", "normalize", "frame_stack", "env_wrapper", "env_kwargs")
MAX_ENVS = 4096
# The ids that a module registers on import. Most of ALE's are plain names, so it gets all that are left.
_FAMILIES = {"minigrid-|babyai-": "minigrid", "popgym-": "popgym", ".*novel-v": "rl_zoo3.import_envs", "": "ale_py"}


def register_minatar() -> None:
    """MinAtar does not register its games on import."""
    if "MinAtar/Breakout-v1" not in gym.registry:
        require("minatar.gym", "benchmarks").register_envs()


def canonical_id(env_id: str) -> str:
    """The id as Gymnasium registers it, whatever its case, with its ``module:`` prefix if it has one."""
    module, colon, name = (part.strip() for part in env_id.rpartition(":"))
    if module and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # a console script, unlike `python`, does not look here
    if name.lower().startswith("minatar/"):
        register_minatar()
    if not module and _registered_name(name) is None:
        with suppress(ModuleNotFoundError):  # Gymnasium then says that there is no such env
            import_module(next(family for ids, family in _FAMILIES.items() if re.match(ids, name.lower())))
    return module + colon + (_registered_name(name) or name)


def _registered_name(name: str) -> str | None:
    return name if name in gym.registry else next((known for known in gym.registry if known.lower() == name.lower()), None)


def find_spec(env_id: str) -> EnvSpec | None:
    """What is registered under a canonical id."""
    return gym.registry.get(env_id.rpartition(":")[2])


def is_atari(env_id: str) -> bool:
    return "AtariEnv" in str(getattr(find_spec(env_id), "entry_point", ""))


def make_env(
    env_id: str, options: dict[str, Any], seed: int | None, make: Callable[[str, dict[str, Any]], gym.Env] | None = None
) -> VecEnv:
    """A monitored VecEnv. ``make`` builds each env from its id and its ``env_kwargs``, in place of ``gym.make``."""
    env_id, kwargs = canonical_id(env_id), options.get("env_kwargs") or {}
    # Given an id, SB3 would switch rendering on, which makes LunarLander four times slower.
    factory = partial(gym.make, env_id, **kwargs) if make is None else partial(make, env_id, kwargs)
    wrapper = require("rl_zoo3.utils", "zoo").get_wrapper_class(options) if options.get("env_wrapper") else None
    n_envs = integer("n_envs", options.get("n_envs", 1), high=MAX_ENVS)
    env = make_vec_env(factory, n_envs, seed, wrapper_class=wrapper if is_atari(env_id) else partial(_wrap, wrapper))
    normalize = options.get("normalize", False)
    if isinstance(normalize, dict) or flag("normalize", normalize):
        discount = {"gamma": options["gamma"]} if "gamma" in options else {}
        env = VecNormalize(env, **discount | (normalize if isinstance(normalize, dict) else {}))
    if options.get("frame_stack"):
        env = VecFrameStack(env, integer("frame_stack", options["frame_stack"]))
    return env


def has_time_limit(env: VecEnv) -> bool:
    """Whether its episodes are sure to end. ALE keeps a limit of its own."""
    spec = env.get_attr("spec")[0]
    return spec is not None and (spec.max_episode_steps is not None or is_atari(spec.id))


def _wrap(wrapper: Callable[[gym.Env], gym.Env] | None, monitor: Monitor) -> gym.Env:
    """SB3's VecEnvs cannot hold nested observations."""
    return adapt_env(_WholeEpisodes(wrapper, monitor))


class _WholeEpisodes(gym.Wrapper):
    """The Monitor sits inside ``env_wrapper``, to see the env's own rewards, and so misses an end that a wrapper makes."""

    def __init__(self, wrapper: Callable[[gym.Env], gym.Env] | None, monitor: Monitor) -> None:
        super().__init__(monitor if wrapper is None else wrapper(monitor))
        self.monitor = monitor

    def return_so_far(self) -> float:
        return sum(self.monitor.rewards)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            info = info | {"episode": {"r": self.return_so_far(), "l": len(self.monitor.rewards)}}
        return observation, reward, terminated, truncated, info

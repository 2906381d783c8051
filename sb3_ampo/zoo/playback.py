"""The Zoo's ``enjoy`` and ``record_video``, with masks, nested observations and the config's ``env_kwargs``."""

import runpy
from collections import UserDict
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from rl_zoo3 import utils
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.experiments.agents import OUR_ALGORITHMS
from sb3_ampo.spaces.adaptation import adapt_env
from sb3_ampo.zoo.envs import MaskedAgent


def register() -> None:
    playback = _Playback()
    vars(import_module("rl_zoo3.enjoy")).update(ALGOS=playback, create_test_env=playback.create_test_env)


def record_video() -> None:
    """The Zoo's script of that name, which has no function to call. It reads ``sys.argv``."""
    playback = _Playback()
    with patch.multiple(utils, ALGOS=playback, create_test_env=playback.create_test_env):
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")


class _Playback(UserDict[str, Any]):
    """The Zoo's ``ALGOS`` for a script that builds an env, and then loads a model to act in it."""

    def __init__(self) -> None:
        self.data, self.create = utils.ALGOS, utils.create_test_env

    def create_test_env(
        self, env_id: str, *, hyperparams: dict[str, Any], env_kwargs: dict[str, Any], **options: Any
    ) -> VecEnv:
        given = hyperparams.get("env_wrapper") or []
        wrappers = [*(given if isinstance(given, list) else [given]), f"{adapt_env.__module__}.{adapt_env.__name__}"]
        env_kwargs = (hyperparams.get("env_kwargs") or {}) | env_kwargs
        self.env = self.create(env_id, hyperparams=hyperparams | {"env_wrapper": wrappers}, env_kwargs=env_kwargs, **options)
        return self.env

    def __getitem__(self, name: str) -> Any:
        def load(*arguments: Any, **options: Any) -> MaskedAgent:
            return MaskedAgent(self.data[name].load(*arguments, **options), self.env)

        return SimpleNamespace(load=load) if name in OUR_ALGORITHMS else self.data[name]

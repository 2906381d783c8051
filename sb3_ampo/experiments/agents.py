"""Agents, ours and their peers, from a name and plain-data options."""

import inspect
import re
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import yaml
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.experiments.envs import ENV_OPTIONS, canonical_id, is_atari
from sb3_ampo.experiments.options import plain
from sb3_ampo.extras import locate, require
from sb3_ampo.parsing import choice, integer, number, refuse_unknown

OUR_ALGORITHMS = {"ampo": "AMPO", "mdpo": "MDPO", "npg": "NPGLogLinear"}
_SB3_ALGORITHMS = {"ppo": "PPO", "a2c": "A2C", "sac": "SAC", "td3": "TD3", "dqn": "DQN"}
_CONTRIB_ALGORITHMS = {
    "trpo": "TRPO",
    "maskable_ppo": "MaskablePPO",
    "recurrent_ppo": "RecurrentPPO",
    "tqc": "TQC",
    "crossq": "CrossQ",
}
ALGORITHMS = OUR_ALGORITHMS | _SB3_ALGORITHMS | _CONTRIB_ALGORITHMS

_SET_BY_THE_RUN = ("env", "seed", "verbose", "tensorboard_log", "_init_setup_model")
_ZOO_NAMES = {"recurrent_ppo": "ppo_lstm"}
# What the Zoo's configs have in scope.
_SHORT_NAMES = {"nn": "torch.nn", "th": "torch"} | {
    known.__name__: f"{known.__module__}.{known.__name__}" for known in (RMSpropTFLike, HerReplayBuffer)
}
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_ONLY_ACTIONS = {"dqn": spaces.Discrete} | dict.fromkeys(("sac", "td3", "tqc", "crossq"), spaces.Box)


def algorithm_class(name: str) -> type[BaseAlgorithm]:
    name = choice("algorithm", name, ALGORITHMS)
    if name in _CONTRIB_ALGORITHMS:
        return getattr(require("sb3_contrib", "compare"), ALGORITHMS[name])
    return getattr(import_module("sb3_ampo" if name in OUR_ALGORITHMS else "stable_baselines3"), ALGORITHMS[name])


def default_options(algorithm: str) -> dict[str, Any]:
    """Every constructor argument that a run may set, with its default."""
    parameters = inspect.signature(algorithm_class(algorithm)).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in _SET_BY_THE_RUN}
    # With one thread and small networks the CPU is the faster device, and timings stay comparable.
    return defaults | {"policy": None, "device": "cpu"}


def zoo_config_path(algorithm: str) -> Path:
    if algorithm in OUR_ALGORITHMS:
        return Path(str(files("sb3_ampo.zoo_configs") / f"{algorithm}.yml"))
    # Found, not imported: importing the Zoo replaces Gymnasium's TimeLimit.
    return locate("rl_zoo3", "zoo") / "hyperparams" / f"{_ZOO_NAMES.get(algorithm, algorithm)}.yml"


def zoo_options(algorithm: str, env_id: str) -> dict[str, Any]:
    """The Zoo entry for an env, or else ``atari`` for an ALE game, or else ``default``."""
    path = zoo_config_path(algorithm)
    entries = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    env_id = canonical_id(env_id)
    names = [env_id.rpartition(":")[2], *(["atari"] if is_atari(env_id) else []), "default"]
    entry = next((entries[name] for name in names if name in entries), None)
    if entry is None:
        raise ValueError(f"The Zoo has no {algorithm} config for {env_id}; use config=defaults")
    return plain(entry)


def make_agent(algorithm: str, env: VecEnv, options: dict[str, Any], **run_arguments: Any) -> BaseAlgorithm:
    """Build an agent. ``options`` may hold env options too, which ``make_env`` has used."""
    agent_class = algorithm_class(algorithm)
    arguments = {name: _live(name, value) for name, value in options.items() if name not in ENV_OPTIONS}
    if algorithm not in OUR_ALGORITHMS:  # ours refuse unknown options themselves, and say more
        arguments = _peer_arguments(algorithm, arguments, env.action_space)
    if reserved := [name for name in arguments if name in _SET_BY_THE_RUN]:
        raise ValueError(f"{reserved[0]} is set by the command, and cannot be an agent option")
    policy = arguments.pop("policy", None) or _default_policy(algorithm, env.observation_space)
    policy = resolve_name(policy) if "." in policy else choice("policy", policy, agent_class.policy_aliases)
    return agent_class(policy, env, **arguments, **run_arguments)


def _default_policy(algorithm: str, space: spaces.Space) -> str:
    if algorithm == "npg":
        return "LinearPolicy"
    inputs = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
    return f"{inputs}LstmPolicy" if algorithm == "recurrent_ppo" else f"{inputs}Policy"


def _live(name: str, value: Any) -> Any:
    """Classes in place of their names: ``nn.ReLU``, ``th.optim.SGD``, ``my_module.MyExtractor``."""
    if isinstance(value, dict):
        return {key: _live(key, item) for key, item in value.items()}
    if isinstance(value, str) and name.endswith(("_class", "_fn")):
        try:
            return resolve_name(re.sub(r"^\w+", lambda first: _SHORT_NAMES.get(first[0], first[0]), value))
        except (ImportError, AttributeError) as error:
            raise ValueError(f"{name}: cannot import {value!r}; write it like nn.ReLU or my_module.MyClass") from error
    return value


def _peer_arguments(algorithm: str, options: dict[str, Any], actions: spaces.Space) -> dict[str, Any]:
    """The options as the Zoo would hand them to the peer."""
    peer, defaults = ALGORITHMS[algorithm], default_options(algorithm)
    if not isinstance(actions, kind := _ONLY_ACTIONS.get(algorithm, spaces.Space)):
        raise ValueError(f"{peer} takes only {kind.__name__} actions, and this env's are {actions}")
    refuse_unknown(peer, options, [*defaults, *(["noise_type", "noise_std"] if "action_noise" in defaults else [])])
    arguments = {name: _peer_value(name, value, defaults.get(name)) for name, value in options.items()}
    noise, spread = arguments.pop("noise_type", None), arguments.pop("noise_std", None)
    if (noise, spread) != (None, None):
        ones = np.ones(actions.shape or ())
        arguments["action_noise"] = _NOISES[choice("noise_type", noise, _NOISES)](0 * ones, number("noise_std", spread) * ones)
    return arguments


def _peer_value(name: str, value: Any, default: Any) -> Any:
    if isinstance(value, str) and value.lower().startswith("lin_"):
        return LinearSchedule(number(name, value[4:]), 0.0, 1.0)
    if type(default) is int and isinstance(value, float):  # such as buffer_size=1e5
        return integer(name, value, -1)
    return tuple(value) if name == "train_freq" and isinstance(value, list) else value

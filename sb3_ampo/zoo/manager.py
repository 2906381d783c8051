"""The Zoo's ``ExperimentManager``, for any env that our agents take."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import import_module
from pprint import pprint
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import optuna
from gymnasium import spaces
from rl_zoo3 import callbacks, exp_manager
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.common.agent import MirrorDescentAlgorithm
from sb3_ampo.experiments.agents import OUR_ALGORITHMS, algorithm_class, zoo_config_path
from sb3_ampo.parsing import choice
from sb3_ampo.spaces.adaptation import adapt_env
from sb3_ampo.zoo.configs import read_entry
from sb3_ampo.zoo.envs import EvaluationLimit, MaskedAgent
from sb3_ampo.zoo.search import SearchSpace, sample_anywhere, to_options


def register() -> None:
    for name in OUR_ALGORITHMS:
        exp_manager.ALGOS[name] = algorithm_class(name)
        exp_manager.HYPERPARAMS_SAMPLER[name] = partial(sample_anywhere, name)
        exp_manager.HYPERPARAMS_CONVERTER[name] = to_options
    vars(exp_manager).update(ExperimentManager=Manager, TrialEvalCallback=_trial_evaluation)
    vars(import_module("rl_zoo3.train")).update(ExperimentManager=Manager)


class Manager(exp_manager.ExperimentManager):
    """Every algorithm gets its config read with care, and ``env_kwargs`` in evaluation. The rest is for our agents."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ours = self.algo in OUR_ALGORITHMS
        self.only_tunes = self.optimize_hyperparameters and not self.continue_training
        if self.ours and not options.get("config"):
            self.config = str(zoo_config_path(self.algo))

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        print(f"Loading hyperparameters from: {self.config}")
        options = read_entry(self.config, self.env_name.gym_id, self._is_atari)
        options |= self._trial_options() | (self.custom_hyperparams or {})
        if self.n_timesteps > 0:
            options.setdefault("n_timesteps", self.n_timesteps)
        if "n_timesteps" not in options:
            raise ValueError(f"{self.config} gives no n_timesteps for {self.env_name.gym_id}; add it, or pass -n")
        if self.env_kwargs:
            options["env_kwargs"] = self.env_kwargs
        self.eval_env_kwargs = self._eval_env_kwargs_args or options.get("env_kwargs") or {}
        saved = OrderedDict(sorted(options.items()))
        print("Hyperparameters:")
        pprint(saved)
        return options, saved

    def _trial_options(self) -> dict[str, Any]:
        if self.trial_id is None:
            return {}
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs the study's --storage and --study-name")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except (KeyError, IndexError) as error:
            raise ValueError(f"{self.storage} has no trial {self.trial_id} in a study named {self.study_name}") from error

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        """Our agents read the Zoo's ``lin_x`` themselves, and forms that the Zoo would refuse."""
        return hyperparams if self.ours else super()._preprocess_schedules(hyperparams)

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """The one step at which the Zoo holds both the options and the env."""
        if not self.ours:
            return super()._preprocess_action_noise(hyperparams, saved, env)
        hyperparams["policy"] = _policy_for(self.algo, env.observation_space, hyperparams.get("policy"))
        if isinstance(hyperparams["policy"], str):
            saved["policy"] = hyperparams["policy"]
        return hyperparams

    def create_log_folder(self) -> None:
        """Tuning saves no model, and ``enjoy`` would take its empty folder for the latest run."""
        if not self.only_tunes:
            super().create_log_folder()

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        limited = eval_env and not self._is_atari  # ALE keeps a limit of its own
        with patch.object(self, "env_wrapper", partial(_wrap, self.env_wrapper, limited) if self.ours else self.env_wrapper):
            return super().create_envs(n_envs, eval_env, no_log or self.only_tunes)

    def create_callbacks(self) -> None:
        n_given = len(self.callbacks)
        super().create_callbacks()
        for callback in self.callbacks[n_given:]:
            if isinstance(callback, EvalCallback):
                _pass_masks(callback)

    def hyperparameters_optimization(self) -> None:
        if not self.ours:
            return super().hyperparameters_optimization()
        with closing(self.create_envs(self.n_envs, no_log=True)) as env:
            model = algorithm_class(self.algo)(env=env, device=self.device, **self._hyperparams)
        space = SearchSpace(model, fixed=self.custom_hyperparams or ())
        del model
        with (
            patch.dict(exp_manager.HYPERPARAMS_SAMPLER, {self.algo: space.sample}),
            patch.object(optuna, "create_study", partial(_study_from, optuna.create_study, space.start())),
        ):
            return super().hyperparameters_optimization()


def _study_from(create: Callable[..., optuna.Study], start: dict[str, Any], **options: Any) -> optuna.Study:
    study = create(**options)
    if not study.trials:
        study.enqueue_trial(start)
    return study


def _policy_for(algorithm: str, space: spaces.Space, given: Any) -> Any:
    keyed = isinstance(space, spaces.Dict)
    if given is None:
        given = "LinearPolicy" if algorithm == "npg" else "CnnPolicy" if is_image_space(space) else "MlpPolicy"
    if not isinstance(given, str):
        return given
    name = choice("policy", given, algorithm_class(algorithm).policy_aliases)
    # The agents take the Mlp names for a Tuple, which has become a Dict by now.
    return name.replace("Mlp", "MultiInput") if keyed else name


def _wrap(given: Callable[[gym.Env], gym.Env] | None, limited: bool, monitor: Monitor) -> gym.Env:
    env = adapt_env(monitor if given is None else given(monitor))
    return EvaluationLimit(env, monitor) if limited and getattr(env.spec, "max_episode_steps", None) is None else env


def _trial_evaluation(*arguments: Any, **options: Any) -> EvalCallback:
    return _pass_masks(callbacks.TrialEvalCallback(*arguments, **options))


def _pass_masks(callback: EvalCallback) -> EvalCallback:
    def init_callback(model: Any) -> None:
        agent: Any = MaskedAgent(model, callback.eval_env) if isinstance(model, MirrorDescentAlgorithm) else model
        type(callback).init_callback(callback, agent)

    vars(callback).update(init_callback=init_callback)
    return callback

"""The base of all three agents: their shared options, the loop of rollouts and guarded updates, and saving."""

import io
import math
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ampo.common import options, reporting, saving
from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.common.collection import Collector
from sb3_ampo.common.devices import choose_device
from sb3_ampo.common.options import Option, PpoOption
from sb3_ampo.common.policies import Observation, ProjectionPolicy
from sb3_ampo.learning.cloning import CLONING_STEPS, clone
from sb3_ampo.learning.guard import blaming_huge_observations, rollback_on_failure
from sb3_ampo.learning.logs import Logs
from sb3_ampo.learning.randomness import make_generator
from sb3_ampo.learning.replay import Replay
from sb3_ampo.learning.stepping import StepControl
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.migration import FORMAT_VERSION, upgrade_model
from sb3_ampo.parsing import choice, flag, integer, number
from sb3_ampo.schedules import Constant, Divergence, ScheduleLike, StepSchedule, make_schedule
from sb3_ampo.spaces.adaptation import adapt_env
from sb3_ampo.spaces.components import Bins, count_choices
from sb3_ampo.spaces.observations import leaf_spaces, map_leaves

Model = TypeVar("Model", bound="MirrorDescentAlgorithm")
File = str | Path | io.BufferedIOBase


def forget_lr_schedule(model: Any, _learning_rate: Any = None) -> None:
    """SB3's users assign to ``lr_schedule`` too. The later assignment wins."""
    vars(model).pop("lr_schedule", None)


class MirrorDescentAlgorithm(OnPolicyAlgorithm):
    """SB3's on-policy base, with options that take effect whenever they are assigned. See ``AMPO`` for their meaning."""

    algorithm_name: ClassVar[str] = ""
    policy: ProjectionPolicy  # type: ignore[assignment]
    rollout_buffer: MirrorRolloutBuffer
    first_action = "policy"
    _last_memory: np.ndarray | None = None  # a recurrent policy's state
    _trained_normalized = _pretrained = False

    learning_rate: Any = Option(options.check_schedule, optional=True, apply=forget_lr_schedule)
    n_steps: Any = Option(integer, default=lambda model: model._default_n_steps())
    gamma: Any = Option(options.share)
    gae_lambda: Any = Option(options.share)
    ent_coef: Any = Option(number)
    step_size = Option[ScheduleLike | None](options.check_schedule, optional=True)
    normalize_advantage = Option[bool](flag)
    baseline = Option[bool](flag)
    state_weighting = Option[str](partial(choice, known=("visits", "discounted")))
    n_bins = Option[Bins](options.check_bins, optional=True, fixed=True)
    policy_kwargs: Any = Option(options.check_dict, fixed=True)
    rollout_buffer_class: Any = Option(options.check_buffer_class, optional=True)
    rollout_buffer_kwargs: Any = Option(options.check_dict)
    seed: Any = Option(partial(integer, low=0, high=2**32 - 1), optional=True, apply=lambda m, seed: m.set_random_seed(seed))
    clip_range, clip_range_vf, target_kl = PpoOption(), PpoOption(), PpoOption()
    vf_coef: Any = PpoOption()
    use_sde: Any = PpoOption()
    sde_sample_freq: Any = PpoOption()

    def __init__(self, policy: Any, env: GymEnv | str | None, arguments: dict[str, Any]) -> None:
        """:param arguments: a subclass's own, by name. Each goes to SB3, or else is one of our options"""
        options.refuse_unknown_arguments(type(self), arguments["unknown"])
        theirs = {name: arguments[name] for name in options.SB3_ARGUMENTS if name in arguments}
        unused = {"vf_coef": 0.0, "use_sde": False, "sde_sample_freq": -1, "max_grad_norm": None}
        super().__init__(self._read_policy(policy), None, **unused | theirs, _init_setup_model=False)  # type: ignore[arg-type]
        if env is not None:
            self._take_env(env)
        for option in options.options_of(type(self)):
            if option.name not in theirs and option.name in arguments:
                setattr(self, option.name, arguments[option.name])
        self.algorithm, self.format_version = self.algorithm_name, FORMAT_VERSION
        self.architecture: dict[str, Any] | None = None
        self._automatic_device = arguments["device"] == "auto"
        if arguments["_init_setup_model"]:
            self._setup_model()

    @abstractmethod
    def _make_policy(self) -> ProjectionPolicy: ...

    @abstractmethod
    def _default_n_steps(self) -> int: ...

    @abstractmethod
    def _estimate(self, rollout: Transitions) -> Estimates:
        """What the model says of a finished rollout, for a callback that reads the buffer. It changes nothing."""

    @abstractmethod
    def _update(self, rollout: Transitions) -> None:
        """One iteration of the algorithm. It fills in the rollout's ``log_probs``."""

    @abstractmethod
    def _replay_capacity(self) -> int: ...

    def _check_options(self) -> None:
        """Refuse options that do not go together. It runs before each update too, since any of them may have changed."""

    def _take_env(self, env: GymEnv | str) -> None:
        """SB3's constructor would refuse an unbounded Box of actions, and switch rendering on, which can be slow."""
        self.env = env = self._wrap_env(gym.make(env) if isinstance(env, str) else env, self.verbose)
        self.observation_space, self.action_space, self.n_envs = env.observation_space, env.action_space, env.num_envs
        self._vec_normalize_env = unwrap_vec_normalize(env)

    @property
    def settings_in_force(self) -> dict[str, float]:
        """The tuned numbers that are not arguments, as they stand now."""
        return {}

    def _read_policy(self, policy: Any) -> Any:
        if isinstance(policy, str):
            return choice("policy", policy, self.policy_aliases)
        if not (isinstance(policy, type) and issubclass(policy, tuple(self.policy_aliases.values()))):
            raise ValueError(f"policy must be one of {', '.join(self.policy_aliases)}, or a subclass of one; got {policy!r}")
        return policy

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = adapt_env(env)
        # Our errors name the remedy, and SB3's assertions would come first.
        if isinstance(env, VecEnv | gym.Env):
            count_choices(env.action_space)
            leaf_spaces(env.observation_space)
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env must be a Gymnasium env, a VecEnv or an env id; got None")
        options.clean_options(self)
        self.stats_window_size = vars(self).pop("stats_window_size", self._stats_window_size)  # a keyword of `load`
        self.steps, self.replay, self.collector = StepControl(), Replay(), Collector()
        self._setup_lr_schedule()
        super().set_random_seed(self.seed)  # the networks' first weights come from torch's global generator
        policy = self._make_policy()
        self.device = choose_device(self.device, self._automatic_device, policy)
        self.policy, self.architecture = policy.to(self.device), asdict(policy.architecture)
        self._check_options()
        self._seed_generators(self.seed)
        if (saved_generator := vars(self).pop("_generator_state", None)) is not None:
            self.rng.bit_generator.state = saved_generator
        self.rollout_buffer = self._make_buffer()
        options.publish_options(self)

    def _instantiate_policy(self, **ours: Any) -> Any:
        """The policy, from ``policy_kwargs`` and the agent's own options for it."""
        if misplaced := [name for name in ours if name in self.policy_kwargs]:
            raise ValueError(f"{misplaced[0]} is an argument of {type(self).__name__}, not of policy_kwargs")
        saved = {} if self.architecture is None else {"architecture": self.architecture}
        return self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs | ours | saved
        )

    @property
    def stats_window_size(self) -> int:
        return self._stats_window_size

    @stats_window_size.setter
    def stats_window_size(self, value: int) -> None:
        self._stats_window_size = size = integer("stats_window_size", value)
        if self.ep_info_buffer is not None and self.ep_success_buffer is not None:
            self.ep_info_buffer, self.ep_success_buffer = deque(self.ep_info_buffer, size), deque(self.ep_success_buffer, size)

    def lr_schedule(self, progress_remaining: float) -> float:
        return make_schedule(self.learning_rate, "learning_rate")(progress_remaining, self.steps.n_iterations)

    def _setup_lr_schedule(self) -> None:
        forget_lr_schedule(self)

    def _step_schedule(self, default_divergence: float) -> StepSchedule:
        """:param default_divergence: under ``entropy``"""
        if self.step_size is None:
            return Divergence(Constant(default_divergence * self.policy.score_unit))
        return make_schedule(self.step_size)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed what SB3 seeds, and the model's own generators."""
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators(seed)

    def _seed_generators(self, seed: int | None) -> None:
        # `predict` has its own, so that an evaluation in a callback does not change the run.
        self.rng, self.policy.rng = make_generator(seed).spawn(2)

    def _make_buffer(self) -> MirrorRolloutBuffer:
        self._buffer_recipe = self._wanted_buffer()
        described = (self.n_steps, self.observation_space, self.action_space, self.policy.layout)
        settings = {"device": self.device, "gamma": self.gamma, "gae_lambda": self.gae_lambda, "n_envs": self.n_envs}
        kind: Any = self.rollout_buffer_class or MirrorRolloutBuffer
        return kind(*described, **settings, **self.rollout_buffer_kwargs)

    def _wanted_buffer(self) -> tuple[Any, ...]:
        return self.n_steps, self.n_envs, self.rollout_buffer_class, dict(self.rollout_buffer_kwargs)

    def _renew_buffer(self) -> MirrorRolloutBuffer:
        """The buffer for the next rollout, in line with the options as they now stand."""
        if self._wanted_buffer() != self._buffer_recipe:
            episode_steps, self.rollout_buffer = self.rollout_buffer.episode_steps, self._make_buffer()
            self.rollout_buffer.episode_steps[:] = episode_steps[: self.n_envs]
        self.rollout_buffer.gamma, self.rollout_buffer.gae_lambda = self.gamma, self.gae_lambda
        return self.rollout_buffer

    def learn(
        self: Model,
        total_timesteps: float,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Model:
        """Train, as PPO's ``learn`` does.

        :param use_masking: None takes masks from the env's ``action_masks()``, or else from ``obs["action_mask"]``.
            True insists on masks, and looks in ``info["action_mask"]`` too. False ignores them
        """
        self.collector.choose_masking(self, use_masking, reset_num_timesteps)
        self._check_options()
        budget: Any = math.inf if total_timesteps == math.inf else math.ceil(number("total_timesteps", total_timesteps))
        self._trained_normalized = self._normalizes_observations()
        if self._custom_logger:
            reporting.drop_update_metrics(self.logger)  # they were written when the last `learn` ended
        iterations_before = self.steps.n_iterations
        super().learn(budget, callback, log_interval, tb_log_name or type(self).__name__, reset_num_timesteps, progress_bar)
        if log_interval is not None and self.steps.n_iterations > iterations_before:
            reporting.write_last_update(self.logger, self.num_timesteps)
        return self

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        prepared = super()._setup_learn(*args, **kwargs)
        reporting.record_options(self)
        return prepared

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        is_complete = self.collector.collect(self, env, callback, rollout_buffer)
        self.replay.units = {} if self.collector.rescaling is None else self.collector.rescaling.convert_replay(self.replay)
        return is_complete

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may run past the budget.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def train(self) -> None:
        """Update on the latest rollout. If that fails or is interrupted, the model stays as it was."""
        self._check_options()
        rollout = self.rollout_buffer.rollout()
        if self.collector.rescaling is not None:
            rollout = self.collector.rescaling.converted(rollout)
        with blaming_huge_observations(self.rollout_buffer.observations), rollback_on_failure(self):
            self._update(rollout)
            self.policy.refuse_ignored_overrides(rollout.observations, rollout.choices)  # once outputs are not all 0
            self.steps.advance(len(rollout))
        self._remember(rollout)
        options.publish_options(self)
        reporting.record_rollout(self)

    def _remember(self, rollout: Transitions) -> None:
        self.replay.add(rollout, self._replay_capacity())

    def pretrain(
        self: Model,
        observations: Any,
        actions: Any = None,
        action_masks: Any = None,
        *,
        rewards: Any = None,
        next_observations: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        n_steps: int = CLONING_STEPS,
    ) -> Model:
        """Clone demonstrations. Given their outcomes too, keep them in the replay and improve on the clone.

        :param observations: a batch, or a Minari dataset in place of all the arrays. With ``rewards`` they are as the env
            gives them, and else as ``predict`` takes them
        :param actions: a batch, as the env takes them
        :param n_steps: gradient steps of cloning, of 256 rows each. The other work grows in proportion
        """
        n_steps = integer("n_steps", n_steps)
        logs = Logs(observations, actions, action_masks, rewards, next_observations, terminated, truncated).unpacked(
            self.policy
        )
        if logs.has_outcomes:
            self._take_logs(logs, self.replay, n_steps)
        else:
            with rollback_on_failure(self):
                self._clone(*logs.demonstrations(self.policy), n_steps)
            self.steps.give_head_start(self.settings_in_force)
        return self

    def _clone(self, obs: Any, choices: th.Tensor, legal: th.Tensor | None, n_steps: int) -> None:
        clone(self.policy, obs, choices, legal, n_steps, self.rng)
        self.steps.note_cloning()
        self._pretrained = True

    def _take_logs(self, logs: Logs, replay: Replay, n_steps: int) -> None:
        """Keep ``replay`` with the logs added, and learn from them unless ``n_steps`` is 0."""
        raise ValueError(
            f"{type(self).__name__} only clones: give pretrain observations and actions alone. "
            "AMPO and MDPO take rewards, next_observations, Minari datasets and SB3's replay buffers"
        )

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As PPO's ``predict``. ``action_masks`` is true where an action is legal."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def action_probabilities(self, observation: Observation, action_masks: Any = None, **memory: Any) -> np.ndarray:
        """π(·|s), with the components side by side on the last axis, as in sb3-contrib's masks.

        :param memory: for a recurrent policy, ``state`` and ``episode_start`` as in ``predict``
        """
        return self.policy.action_probabilities(observation, action_masks, **memory)

    def _excluded_save_params(self) -> list[str]:
        ours = [
            "lr_schedule",
            "rng",
            "replay",
            "collector",
            "_buffer_recipe",
            "_automatic_device",
            "_given",
            "settings_in_force",
        ]
        return [*super()._excluded_save_params(), *ours]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "steps"], []

    def __getstate__(self) -> dict[str, Any]:
        """For ``pickle`` and ``deepcopy``. A logger holds open files, so a copy starts its own."""
        return {name: value for name, value in vars(self).items() if name != "_logger"} | {"_custom_logger": False}

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As PPO's ``save``, but a failure leaves an earlier file intact. ``.zip`` is added to a name without it."""
        twin = object.__new__(type(self))
        # Options are saved as they were given. Arrays that are views would be pickled in a way that older NumPy cannot read.
        vars(twin).update(vars(self) | options.given_options(self), _generator_state=self.rng.bit_generator.state)
        for name in ("_last_obs", "_last_original_obs"):
            vars(twin)[name] = map_leaves(lambda leaf: None if leaf is None else leaf.copy(), vars(self)[name])
        with saving.destination(path, saving.with_zip_suffix) as file:
            OnPolicyAlgorithm.save(twin, file, exclude, include)

    @classmethod
    def load(
        cls: type[Model],
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Model:
        """As PPO's ``load``. Keyword arguments replace saved options, and are checked like the constructor's."""
        options.refuse_unknown_arguments(cls, kwargs)
        # As custom objects they are never unpickled, so a keyword repairs a field that cannot be. SB3 compares policy_kwargs.
        replaced = (custom_objects or {}) | {name: value for name, value in kwargs.items() if name != "policy_kwargs"}
        saving.check_saved(cls, fields := saving.saved_fields(path), replaced)
        if replaced.get("seed") is not None:
            replaced["_generator_state"] = None
        if force_reset and env is not None:
            replaced |= {"_last_obs": None, "_last_original_obs": None}
        with saving.strict_unpickling():
            source = upgrade_model(saving.find_model(path), fields, replaced)
            model = super().load(source, env, device, replaced, print_system_info, force_reset, **kwargs)
        if env is not None:
            model._warn_of_lost_normalization()
        return model

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As PPO's. What ``get_parameters`` gives holds the run's clocks too, so that learning goes on as after ``load``."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = saving.read_parameters(parameters, device)
        ours = {name: state for name, state in self.get_parameters().items() if not name.startswith("policy")}
        super().set_parameters(ours | parameters, exact_match, device)
        options.publish_options(self)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As PPO's ``set_env``."""
        super().set_env(env, force_reset)
        self._warn_of_lost_normalization()

    def _warn_of_lost_normalization(self) -> None:
        if self._trained_normalized and not self._normalizes_observations():
            warnings.warn(
                "This model was trained under VecNormalize, but the env lacks it: use VecNormalize.load", stacklevel=3
            )

    def _normalizes_observations(self) -> bool:
        return self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs

    def save_replay_buffer(self, path: File) -> None:
        """Write the replay, which ``save`` leaves out. A failure leaves an earlier file intact."""
        saving.write_replay(self, path)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace the replay with what ``save_replay_buffer`` wrote, ours or that of SB3's SAC, TD3 or DQN.

        SB3's steps are kept as logs. A model that has learned nothing yet learns from them, as in ``pretrain``.

        :param truncate_last_traj: SB3's argument for HER. Every rollout is closed at its end already
        """
        if isinstance(content := saving.read_replay(self, path), Logs):
            is_new = not self.steps.n_iterations and not self._pretrained
            self._take_logs(content, Replay(), CLONING_STEPS * is_new)
        else:
            self.replay = content

    @property
    def replay_buffer(self) -> Replay:
        """The name by which ``CheckpointCallback`` and the Zoo tell that there is a replay to save."""
        return self.replay

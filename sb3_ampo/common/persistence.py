"""Saving, loading and copying a model."""

import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ampo.common.configuration import ConfiguredAlgorithm
from sb3_ampo.common.options import options_of, refuse_unknown_arguments
from sb3_ampo.common.saving import atomic_path, find_model, saved_fields, strict_unpickling, with_zip_suffix
from sb3_ampo.learning.replay import Replay
from sb3_ampo.migration import FORMAT_VERSION, migrate
from sb3_ampo.parsing import split_choice

Model = TypeVar("Model", bound="PersistentAlgorithm")


class PersistentAlgorithm(ConfiguredAlgorithm):
    replay: Replay
    _trained_normalized = False

    def _setup_model(self) -> None:
        migrate(self)
        saved_generator = vars(self).pop("_generator_state", None)
        super()._setup_model()
        if saved_generator is not None:
            self.rng.bit_generator.state = saved_generator
        self.replay = Replay()

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "lr_schedule",
            "rng",
            "replay",
            "_buffer_recipe",
            "collector",
            "_automatic_device",
        ]

    def __getstate__(self) -> dict[str, Any]:
        """For ``pickle`` and ``deepcopy``. A logger holds open files, so a copy starts its own."""
        return {name: value for name, value in vars(self).items() if name != "_logger"} | {"_custom_logger": False}

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As PPO's ``save``, but a failure leaves an earlier file intact. ``.zip`` is added to a name without it."""
        self._generator_state = self.rng.bit_generator.state
        if not isinstance(path, str | Path):
            super().save(path, exclude, include)
            return
        with atomic_path(with_zip_suffix(path)) as temporary, temporary.open("wb") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls: type[Model],
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Model:
        """As PPO's ``load``. Keyword arguments replace saved options, and are checked like the constructor's."""
        refuse_unknown_arguments(cls, kwargs)
        # As custom objects they are never unpickled, so a keyword repairs a field that cannot be. SB3 compares policy_kwargs.
        replaced = (custom_objects or {}) | {name: value for name, value in kwargs.items() if name != "policy_kwargs"}
        cls._check_saved(saved_fields(path), replaced)
        if replaced.get("seed") is not None:
            replaced["_generator_state"] = None
        with strict_unpickling():
            model = super().load(find_model(path), env, device, replaced, print_system_info, force_reset, **kwargs)
        if env is not None:
            model._warn_of_lost_normalization()
        return model

    @classmethod
    def _check_saved(cls, saved: dict[str, Any], changes: dict[str, Any]) -> None:
        if saved.get("algorithm") != cls.algorithm_name:
            raise ValueError(
                f"This file holds a model of {saved.get('algorithm', 'another library')}, not {cls.algorithm_name}"
            )
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"This model has format {saved['format_version']}, newer than {FORMAT_VERSION}: upgrade sb3-ampo")
        for name in {option.name for option in options_of(cls) if option.fixed} & set(changes):
            # A pickled object shows as a dict here, and may be replaced: that is how to repair one that fails to load.
            if not isinstance(saved[name], dict) and split_choice(str(changes[name])) != split_choice(str(saved[name])):
                raise ValueError(f"{name} cannot change on load: the weights were learned with {saved[name]!r}")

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

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Write the kept rollouts, which ``save`` leaves out. A failure leaves an earlier file intact."""
        content = {"format_version": FORMAT_VERSION, "spaces": self._replay_spaces(), "rollouts": self.replay.to_arrays()}
        if not isinstance(path, str | Path):
            save_to_pkl(path, content)
            return
        with atomic_path(Path(path if Path(path).suffix else f"{path}.pkl")) as temporary, temporary.open("wb") as file:
            save_to_pkl(file, content)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Replace the kept rollouts with those that ``save_replay_buffer`` wrote.

        :param truncate_last_traj: SB3's argument for HER. Every rollout is closed at its end already
        """
        content = load_from_pkl(path)
        if not (isinstance(content, dict) and content.keys() >= {"format_version", "spaces", "rollouts"}):
            raise ValueError(f"{path} is not a replay that save_replay_buffer wrote")
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {content['format_version']}, newer than {FORMAT_VERSION}: upgrade sb3-ampo")
        if content["spaces"] != self._replay_spaces():
            raise ValueError(f"{path} holds experience of other spaces or bins: {content['spaces']}")
        self.replay = Replay.from_arrays(content["rollouts"], self.device)

    @property
    def replay_buffer(self) -> Replay:
        """The name by which ``CheckpointCallback`` and the Zoo tell that there is a replay to save."""
        return self.replay

    def _replay_spaces(self) -> tuple[Any, ...]:
        return self.observation_space, self.action_space, self.policy.layout.n_choices

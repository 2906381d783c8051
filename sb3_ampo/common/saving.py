"""Atomic writes, and the checks that keep a saved model from loading as something else."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile, ZipFile

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file, save_to_pkl

from sb3_ampo.common.options import options_of
from sb3_ampo.learning.logs import Logs, from_sb3_buffer
from sb3_ampo.learning.replay import Replay
from sb3_ampo.migration import FORMAT_VERSION, upgrade_model, upgrade_replay
from sb3_ampo.parsing import split_choice


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path that replaces ``path`` if the block succeeds, and is removed if it fails."""
    path = path.resolve()  # write through a symbolic link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def with_zip_suffix(path: str | Path) -> Path:
    """Unlike SB3, this adds ``.zip`` to a name with a dot in it too, such as ``eta_0.5``."""
    return Path(path if str(path).lower().endswith(".zip") else f"{path}.zip")


def find_model(path: str | Path | io.BufferedIOBase) -> Path | io.BufferedIOBase:
    """The file that ``save(path)`` wrote, or else ``path`` itself."""
    if not isinstance(path, str | Path):
        return path
    return Path(path) if Path(path).is_file() and not with_zip_suffix(path).is_file() else with_zip_suffix(path)


def saved_fields(path: str | Path | io.BufferedIOBase) -> dict[str, Any]:
    """A saved model's fields as they stand in the file, with nothing unpickled."""
    try:
        with ZipFile(find_model(path)) as archive:
            return json.loads(archive.read("data"))
    except (BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model") from error


@contextmanager
def strict_unpickling() -> Iterator[None]:
    """SB3 only warns of a field that it cannot restore, and then uses the constructor's default.

    That will do for the last observations alone, without which the env is reset.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not deserialize object (?!_last_obs|_last_original_obs)")
        try:
            yield
        except UserWarning as warning:
            if "Could not deserialize object" not in str(warning):
                raise
            raise ValueError(f"The saved model cannot be restored. {warning}") from None


@contextmanager
def destination(target: str | Path | io.BufferedIOBase, name: Callable[[Path], Path]) -> Iterator[Any]:
    """An open file to write to. A path is completed by ``name``, and a failure leaves an earlier file there intact."""
    if not isinstance(target, str | Path):
        yield target
        return
    with atomic_path(name(Path(target))) as temporary, temporary.open("wb") as file:
        yield file


def check_saved(agent: Any, saved: dict[str, Any], changes: dict[str, Any]) -> None:
    """Refuse a file of another agent, and a change to an option that the weights depend on."""
    if saved.get("algorithm") != agent.algorithm_name:
        raise ValueError(f"This file holds a model of {saved.get('algorithm', 'another library')}, not {agent.algorithm_name}")
    for name in {option.name for option in options_of(agent) if option.fixed} & set(changes):
        # A pickled object shows as a dict here, and may be replaced: that is how to repair one that fails to load.
        if not isinstance(saved[name], dict) and split_choice(str(changes[name])) != split_choice(str(saved[name])):
            raise ValueError(f"{name} cannot change on load: the weights were learned with {saved[name]!r}")


def read_parameters(path: str | Path | io.BufferedIOBase, device: Any) -> dict[str, Any]:
    """A saved model's state dicts, by name."""
    source = upgrade_model(find_model(path), saved_fields(path), {})
    return load_from_zip_file(source, load_data=False, device=device)[1]


def write_replay(model: Any, target: str | Path | io.BufferedIOBase) -> None:
    content = {"format_version": FORMAT_VERSION, "spaces": _replay_spaces(model), **model.replay.to_arrays()}
    with destination(target, lambda path: path if path.suffix else path.with_suffix(".pkl")) as file:
        save_to_pkl(file, content)


def read_replay(model: Any, source: str | Path | io.BufferedIOBase) -> Replay | Logs:
    content = load_from_pkl(source)
    if isinstance(content, ReplayBuffer):
        return from_sb3_buffer(content, model.policy)
    if not (isinstance(content, dict) and content.keys() >= {"format_version", "spaces"}):
        raise ValueError(f"{source} is not a replay that save_replay_buffer wrote")
    content = upgrade_replay(content, source)
    if content["spaces"] != _replay_spaces(model):
        raise ValueError(f"{source} holds experience of other spaces or bins: {content['spaces']}")
    replay = Replay.from_arrays(content, model.device)
    if replay.size() and replay.state_shape != model.policy.state_shape:
        raise ValueError(f"{source} holds experience of a policy with another memory: states of shape {replay.state_shape}")
    goals = bool(getattr(model, "n_sampled_goal", 0))
    if not replay.holds("legal" in replay.columns, notes=goals):
        raise ValueError(f"{source} was collected with n_sampled_goal {'off' if goals else 'on'}: set the model's likewise")
    if replay.logs.size() and not hasattr(model, "n_sampled_goal"):
        raise ValueError(f"{source} holds logs, which {type(model).__name__} cannot learn from")
    return replay


def _replay_spaces(model: Any) -> tuple[Any, ...]:
    layout = model.policy.layout
    return model.observation_space, model.action_space, "no bins" if layout.continuous else layout.n_choices

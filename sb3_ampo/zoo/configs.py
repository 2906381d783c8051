"""A Zoo config's entry for an env, read as people write it."""

import re
import runpy
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

from sb3_ampo.experiments.options import clean_keys, count, read_number, read_yaml

_NO_BREAK_SPACES = "\u00a0\u2007\u202f"
_QUOTES_AND_COMMENTS = re.compile(r"""(?<![^\s(\[{,=])("[^"]*"|'[^']*')|(?<!\S)#.*""")
_COUNTS = ("n_timesteps", "n_envs", "n_steps", "batch_size")
_SAME_TASK = {"Taxi-v3": "Taxi-v4"}


def read_entry(config: str, env_id: str, is_atari: bool) -> dict[str, Any]:
    """The entry for the env, or else ``atari`` for an ALE game, or else ``default``.

    :param config: a YAML file, or a Python file or module with a dict ``hyperparams``
    """
    written = {str(name).strip(): entry for name, entry in _read_entries(config).items()}
    entries = {name.lower(): entry for name, entry in written.items()}
    # A game must not fall back on an entry that lacks the Atari wrappers.
    names = list(dict.fromkeys([env_id, _SAME_TASK.get(env_id, env_id), "atari" if is_atari else "default"]))
    name = next((name for name in names if name.lower() in entries), None)
    if name is None:
        raise ValueError(f"{config} has no entry for {' or '.join(names)}; it has {', '.join(written)}")
    entry = written.get(name, entries[name.lower()])
    if not isinstance(entry, dict):
        raise ValueError(f"{config}: the entry {name} must hold indented `name: value` lines")
    try:
        return {key: _read_value(key, value) for key, value in clean_keys(deepcopy(entry)).items()}
    except ValueError as error:
        raise ValueError(f"{config}: {error}") from error


def _read_entries(config: str) -> dict[str, Any]:
    if config.lower().endswith((".yml", ".yaml")):
        return _read_yaml(Path(config))
    names = runpy.run_path(config) if config.endswith(".py") else vars(import_module(config))
    if not isinstance(names.get("hyperparams"), dict):
        raise ValueError(f"{config} must define a dict named hyperparams")
    return names["hyperparams"]


def _read_yaml(path: Path) -> dict[str, Any]:
    """YAML takes a no-break space for a letter, so that a line which it indents would leave its entry unnoticed."""
    lines = [_QUOTES_AND_COMMENTS.sub("", line) for line in path.read_text("utf-8-sig", "replace").split("\n")]
    if not "".join(lines).strip():
        raise ValueError(f"{path} is empty; it needs an entry for the env, or one named default")
    _refuse(path, lines, _NO_BREAK_SPACES, "a no-break space")
    try:
        entries = read_yaml(path)
    except ValueError as error:
        _refuse(path, lines, "\t", "a tab")
        raise ValueError(" ".join(str(error).split())) from error
    anchors = [line.partition(":")[0] for line in lines if "&" in line]
    if stray := [name for name, entry in entries.items() if not isinstance(entry, dict) and name not in anchors]:
        raise ValueError(f"{path}: `{stray[0]}` must be an entry with indented `name: value` lines, or be inside one")
    return entries


def _refuse(path: Path, lines: list[str], characters: str, name: str) -> None:
    for number, line in enumerate(lines, 1):
        if set(line) & set(characters):
            raise ValueError(f"{path} has {name} on line {number}; YAML needs plain spaces")


def _read_value(key: str, value: Any) -> Any:
    if key in _COUNTS and value is not None:
        return count(key, value)
    return read_number(value) if isinstance(value, str) else value  # the Zoo would take a quoted number for a schedule

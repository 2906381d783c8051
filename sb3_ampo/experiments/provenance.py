"""Digests of the code that decides a run's outcome, so that a stored run is not taken for a run of other code."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from sb3_ampo.experiments.agents import OUR_ALGORITHMS
from sb3_ampo.experiments.envs import find_spec

_PACKAGE = Path(__file__).parent.parent
_NO_PART_OF_AN_AGENT = {"cli", "experiments", "exact", "export", "zoo", "__main__"}
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
# A run records these packages' versions instead.
_LIBRARIES = {"gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3", "torch", "sb3_ampo"}
_INSTALLED = {"site-packages", "dist-packages"}


def code_of(algorithm: str, env_id: str, options: dict[str, Any]) -> dict[str, str]:
    """A digest for our agents' source, and for each module that the env or an option names. Build the agent first."""
    entry_point = getattr(find_spec(env_id), "entry_point", None)
    names = [env_id.rpartition(":")[0], getattr(entry_point, "__module__", ""), *_modules_in([entry_point, options])]
    sources = {name: _sources(name) for name in sorted(set(names))}
    code = {name: _digest(*files) for name, files in sources.items() if files}
    return code | ({"sb3_ampo": agent_digest()} if algorithm in OUR_ALGORITHMS else {})


def _sources(name: str) -> list[Path]:
    """A loaded module's file, and those that it imports, at any depth, from its own package or from the user's folders."""
    files: dict[str, Path] = {}
    waiting = [name]
    while waiting:
        module = waiting.pop()
        file, package = Path(getattr(sys.modules.get(module), "__file__", None) or ""), module.partition(".")[0]
        installed = package in sys.stdlib_module_names or not _INSTALLED.isdisjoint(file.parts)
        wanted = package not in _LIBRARIES and (package == name.partition(".")[0] or not installed)
        if wanted and module not in files and file.is_file():
            files[module] = file
            waiting += _imports(file, sys.modules[module].__package__) if file.suffix == ".py" else []
    return [files[module] for module in sorted(files)]


@cache
def _imports(file: Path, package: str | None) -> list[str]:
    """The names that may be modules."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that cannot work, in a branch that is not taken
                source = resolve_name("." * node.level + (node.module or ""), package)
                names += [source, *(f"{source}.{alias.name}" for alias in node.names)]
    return names


@cache
def agent_digest() -> str:
    parts = [part for part in sorted(_PACKAGE.iterdir()) if part.stem not in _NO_PART_OF_AN_AGENT]
    return _digest(*(file for part in parts for file in sorted([part, *part.rglob("*")]) if file.suffix == ".py"))


@cache  # a process goes on running the code that it imported, whatever becomes of the files
def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)).hexdigest()[:12]


def _modules_in(value: Any) -> Iterator[str]:
    """The modules of names such as ``my_module.MyExtractor``, at any depth."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _modules_in(item)
    elif isinstance(value, str) and _DOTTED_NAME.fullmatch(value):
        yield value.rpartition(":" if ":" in value else ".")[0]

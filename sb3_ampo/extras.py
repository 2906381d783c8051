"""Imports of the packages that only an extra installs."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def locate(package: str, extra: str) -> Path:
    """The folder of an optional package, without importing it."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f'This needs {package}. In the sb3-ampo checkout, run: pip install ".[{extra}]"')
    return Path(spec.origin).parent


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or say which extra has it."""
    locate(module.partition(".")[0], extra)
    return import_module(module)

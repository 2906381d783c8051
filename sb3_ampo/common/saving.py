"""Atomic writes, and the checks that keep a saved model from loading as something else."""

import io
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile, ZipFile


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
    """SB3 only warns of a field that it cannot restore, and then uses the constructor's default."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not deserialize object")
        try:
            yield
        except UserWarning as warning:
            if "Could not deserialize object" not in str(warning):
                raise
            raise ValueError(f"The saved model cannot be restored. {warning}") from None

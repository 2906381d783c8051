"""The saved format's version, and what brings an older model up to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

FORMAT_VERSION = 2
# Not an argument, because a user's subclass of a policy need not pass on one that it has never heard of.
_in_force = ContextVar("format_in_force", default=FORMAT_VERSION)


def format_in_force() -> int:
    """The format whose defaults decide the shape of the policy that is being built."""
    return _in_force.get()


@contextmanager
def building_as(version: int) -> Iterator[None]:
    token = _in_force.set(version)
    try:
        yield
    finally:
        _in_force.reset(token)


def migrate(model: Any) -> None:
    """Bring the fields of a model that is being loaded up to date, before its policy is built."""
    if model.format_version < 2:
        model._defaults_format = 1
    model.format_version = FORMAT_VERSION

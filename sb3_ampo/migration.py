"""The saved format's version, and what brings an older model up to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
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


def upgrade_record(
    record: dict[str, Any], version: int, read_model: Callable[[], tuple[str, dict[str, Any]]]
) -> dict[str, Any]:
    """The ``run.json`` of a ``train`` folder, with today's fields.

    :param read_model: gives the algorithm and the saved fields of the folder's model
    """
    if version >= 2:
        return record
    algorithm, fields = read_model()
    return record | {"algorithm": algorithm, "timesteps": max(fields["_total_timesteps"], 1)}


_AGENTS_WITHOUT_DIGESTS = ("ampo", "mdpo", "npg")


def upgrade_result(result: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run that ``compare`` stored at ``path``, with today's fields. None stands for what was not recorded."""
    missing: dict[str, Any] = dict.fromkeys(("successes", "greedy_cut", "sampled_cut"))
    if "code" not in result:  # format 1, which kept a label only in the path of the run's logs
        algorithm, seed, key = result["settings"]["algorithm"], result["settings"]["seed"], path.stem.rpartition("-")[2]
        logs = path.parent.parent.glob(f"tensorboard/*/*/seed{seed}-{key}")
        missing["label"] = next((log.parent.name for log in logs), algorithm)
        missing["code"] = {"sb3_ampo": "0.1.0"} if algorithm in _AGENTS_WITHOUT_DIGESTS else {}
    return missing | result


def codes_that_count(algorithm: str, code: dict[str, str]) -> list[dict[str, str]]:
    """The digests under which a run may be stored. Format 1 kept none: its peers are the same today, and our agents not."""
    return [code] if algorithm in _AGENTS_WITHOUT_DIGESTS else [code, {}]

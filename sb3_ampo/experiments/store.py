"""Finished runs on disk: one JSON file and one TensorBoard folder each."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ampo.experiments.files import FolderLock, check_writable, reading, write_bytes, write_text
from sb3_ampo.experiments.runs import Outcome, Run
from sb3_ampo.migration import codes_that_count, upgrade_result

RESULT_FORMAT_VERSION = 1
_REMEDY = "delete it to repeat that run"


def slug(text: str) -> str:
    """Any text as one harmless path component."""
    return re.sub(r"[^A-Za-z0-9=+-]+", "_", text).strip("_-")[:80] or "_"


def folder_name(text: str) -> str:
    """A harmless path component that no other text has. 50 letters of any script fit a file system's 255 bytes."""
    readable = re.sub(r"[^\w.=+-]+", "_", text)[:50].strip("_.-")
    return text if readable == text else f"{readable}_{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"


class RunStore:
    """Hold ``with store.lock:`` to keep other commands out of the folder. ``sweep`` and ``write_report`` do."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.lock = FolderLock(folder)

    def check_writable(self) -> None:
        for name in ("runs", "tensorboard"):
            check_writable(self.folder / name)

    def read(self, run: Run) -> dict[str, Any] | None:
        """The stored result of exactly this run, if there is one."""
        path = self._find(run)
        return None if path is None else _read_result(path)

    def read_earlier(self, runs: Iterable[Run]) -> list[dict[str, Any]]:
        """Stored results with the env, algorithm and seed of one of ``runs``, that other code made."""
        runs = list(runs)
        current = {self._find(run) for run in runs}
        digests: dict[str, dict[str, str]] = defaultdict(dict)
        for run in runs:
            digests[_stem(run)] |= run.code
        earlier = []
        for path in sorted(set(self.folder.glob("runs/*.json")) - current):
            if (now := digests.get(path.stem.rpartition("-")[0])) is not None:
                result = _read_result(path)
                if any(now.get(name, digest) != digest for name, digest in result["code"].items()):
                    earlier.append(result)
        return earlier

    def failure(self, run: Run) -> str | None:
        """The last line of the error that ended this run's latest attempt."""
        path = self.error_path(run)
        return path.read_text("utf-8", "replace").strip().rpartition("\n")[2] if path.exists() else None

    def error_path(self, run: Run) -> Path:
        return self._path(run, "error.txt")

    def write(self, outcome: Outcome, label: str, *more_labels: str) -> Path:
        """Store a result, or the traceback of a failure, and return where."""
        run = outcome.run
        if outcome.error is not None:
            write_text(self.error_path(run), outcome.error)
            return self.error_path(run)
        for agent in (label, *more_labels):
            logs = self.folder / "tensorboard" / slug(run.env) / folder_name(agent) / f"seed{run.seed}-{run.key}"
            for name, content in outcome.tensorboard.items():
                write_bytes(logs / Path(name).name, content)
        # Last, because this file is what marks the run as finished.
        record = {"format_version": RESULT_FORMAT_VERSION, "settings": run.settings, "label": label, "code": run.code}
        write_text(self._path(run, "json"), json.dumps(record | outcome.result))
        self.error_path(run).unlink(missing_ok=True)
        return self._path(run, "json")

    def _find(self, run: Run) -> Path | None:
        paths = [self._path(replace(run, code=code), "json") for code in codes_that_count(run.algorithm, run.code)]
        return next((path for path in paths if path.exists()), None)

    def _path(self, run: Run, suffix: str) -> Path:
        return self.folder / "runs" / f"{_stem(run)}-{run.key}.{suffix}"


def _stem(run: Run) -> str:
    return f"{slug(run.env)}-{run.algorithm}-seed{run.seed}"


def _read_result(path: Path) -> dict[str, Any]:
    with reading(path, _REMEDY):
        result = json.loads(path.read_bytes())
        if result["format_version"] <= RESULT_FORMAT_VERSION:
            _check_whole(result := upgrade_result(result, path))
            return result
    raise ValueError(f"{path} has format {result['format_version']}, newer than {RESULT_FORMAT_VERSION}: upgrade sb3-ampo")


def _check_whole(result: dict[str, Any]) -> None:
    """Raise for what would otherwise fail only in the report, after all the training."""
    episodes = np.array([result["episodes"][name] for name in ("steps", "seconds", "returns")])
    evaluations = np.array([result["greedy"], result["sampled"]])
    numbers = episodes, evaluations, np.array(result["successes"] or [], dtype=float)
    if not (
        all(array.dtype.kind in "if" for array in numbers)
        and episodes.ndim == evaluations.ndim == 2
        and min(evaluations.size, result["steps"], result["seconds"], result["settings"]["timesteps"]) > 0
        and result["settings"].keys() == {field.name for field in fields(Run)} - {"code"}
        and all(isinstance(result[name], int | None) for name in ("greedy_cut", "sampled_cut"))
        and isinstance(result["versions"], dict)
        and isinstance(result["code"], dict)
    ):
        raise ValueError("A field has the wrong form")

"""Output folders and their files: one command at a time, whole files only, and errors that name the file."""

import errno
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_ampo.common.saving import atomic_path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNFINISHED_WRITE = "." + "[0-9a-f]" * 32 + ".*"


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Name ``path`` in an ``OSError``. A full disk's names no file, and an atomic write's names the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    with blame(path), atomic_path(path) as temporary:
        yield temporary


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with writing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def reading(path: Path, remedy: str, problem: str = "is damaged") -> Iterator[None]:
    """Report a failure to decode ``path`` as damage. Broken pickles and archives raise errors of every kind."""
    try:
        with blame(path):
            yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} {problem}; {remedy}") from error


def finish_even_if_interrupted(write: Callable[[], object]) -> None:
    """An atomic write that an interruption broke off is done again, before the interruption goes on."""
    try:
        write()
    except KeyboardInterrupt:
        write()
        raise


def check_writable(folder: Path, n_bytes: int = 1) -> None:
    with blame(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(n_bytes))


class FolderLock:
    """Keeps other commands out of a folder. It may be entered again by its holder, and dies with its process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = FileLock(folder.resolve() / ".lock", blocking=False)

    def __enter__(self) -> None:
        first = not self._lock.is_locked
        check_writable(self.folder)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"{self.folder} is in use by another command; wait for it, or choose another --out") from None
        if first:
            for left_by_a_kill in [*self.folder.glob(_UNFINISHED_WRITE), *self.folder.glob(f"runs/{_UNFINISHED_WRITE}")]:
                left_by_a_kill.unlink(missing_ok=True)

    def __exit__(self, *_error: object) -> None:
        self._lock.release()


@contextmanager
def quiet_log_writer() -> Iterator[None]:
    """TensorBoard's thread would print a traceback for a full disk, which it raises in the main thread as well."""
    report = threading.excepthook
    threading.excepthook = lambda failure: None if getattr(failure.exc_value, "errno", None) in NO_ROOM else report(failure)
    try:
        yield
    finally:
        threading.excepthook = report

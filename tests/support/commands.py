"""Commands in processes of their own, for the tests that signal or kill them."""

import gc
import multiprocessing
import signal
import sys
import threading
import time
from contextlib import contextmanager

import psutil

from sb3_ampo.cli.main import main


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def started(words, prepare=lambda: None):
    """A fork, which saves importing torch. ``prepare`` runs in it first."""

    def command():
        gc.freeze()  # earlier tests' garbage is not ours to finalise
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):  # a test run in the background ignores these
            signal.signal(number, signal.SIG_DFL)
        threading.excepthook = threading.__excepthook__  # pytest's would hide what a user sees
        sys.unraisablehook = sys.__unraisablehook__  # pytest's also parses source, which can break an import before 3.11.8
        prepare()
        sys.exit(main(words))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def status_of(words, prepare=lambda: None):
    with started(words, prepare) as process:
        process.join()
    return process.exitcode

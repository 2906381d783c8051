"""Runs on this machine. Each has a process to itself, so that a crash takes no other run with it."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from multiprocessing.connection import wait
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.envs.registration import EnvSpec
from joblib import effective_n_jobs
from joblib.externals.loky.backend import get_context

from sb3_ampo.experiments.envs import find_spec
from sb3_ampo.experiments.runs import Outcome, Run

_SECONDS_TO_CLOSE_ENVS = 3
_HANG_AFTER_A_FORK = {"grpc", "jax", "jpype", "mpi4py", "numba", "polars", "ray", "tensorflow"}


def run_locally(execute: Callable[[Run], Outcome], runs: list[Run], n_jobs: int) -> Generator[Outcome, None, None]:
    """Outcomes as they come. Closing the generator stops the runs in progress."""
    if multiprocessing.current_process().daemon:  # such as a pool's worker, which may have no children
        yield from map(execute, runs)
        return
    waiting, limit = runs[::-1], effective_n_jobs(n_jobs)
    workers: list[_Worker] = []
    lifeline = _context().Pipe(duplex=False)
    try:
        while waiting or workers:
            while waiting and len(workers) < limit:
                workers.append(_Worker(execute, waiting.pop(), lifeline))
            # With a timeout, since a dead worker's own children may hold its pipe open.
            wait([worker.pipe for worker in workers], timeout=1)
            for worker in [worker for worker in workers if worker.pipe.poll() or not worker.process.is_alive()]:
                yield worker.outcome()
                worker.end(time.monotonic() + _SECONDS_TO_CLOSE_ENVS)
                workers.remove(worker)
    finally:
        for worker in workers:
            worker.process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE_ENVS
        for worker in workers:
            worker.end(deadline)
        for end in lifeline:
            end.close()


def _context() -> Any:
    # A fork saves importing torch for every run, but is safe only on Linux, and not once a GPU's driver has started.
    can_fork = sys.platform == "linux" and not th.accelerator.is_available() and _HANG_AFTER_A_FORK.isdisjoint(sys.modules)
    return multiprocessing.get_context("fork") if can_fork else get_context("loky")


class _Worker:
    def __init__(self, execute: Callable[[Run], Outcome], run: Run, lifeline: Any) -> None:
        self.run = run
        context = _context()
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(execute, run, find_spec(run.env), sender, lifeline))
        self.process.start()
        sender.close()

    def outcome(self) -> Outcome:
        try:
            return self.pipe.recv() if self.pipe.poll() else self._death()
        except (EOFError, OSError):
            return self._death()

    def _death(self) -> Outcome:
        self.end(time.monotonic() + _SECONDS_TO_CLOSE_ENVS)
        status = self.process.exitcode
        cause = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
        return Outcome(self.run, error=f"The worker process died ({cause}), as it does on a crash or when memory runs out")

    def end(self, deadline: float) -> None:
        self.process.join(max(deadline - time.monotonic(), 0))
        if self.process.is_alive():
            os.kill(self.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            self.process.join()
        self.pipe.close()


def _work(execute: Callable[[Run], Outcome], run: Run, spec: EnvSpec | None, sender: Any, lifeline: Any) -> None:
    gc.freeze()  # collecting the parent's objects would copy their memory, and count in the run's seconds
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # the parent's handlers are not meant for this process
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding closes the envs
    threading.Thread(target=_die_with_parent, args=lifeline, daemon=True).start()
    if spec is not None and ":" not in run.env:
        gym.registry.setdefault(spec.id, spec)  # a new interpreter lacks the envs that the caller registered
    sender.send(execute(run))


def _die_with_parent(reading_end: Any, writing_end: Any) -> None:
    """A parent that is killed outright cannot stop its workers, but every system closes its end of a pipe.

    ``multiprocessing.parent_process()`` has no such pipe in loky's workers, and in forks the younger ones hold it open.
    """
    writing_end.close()
    wait([reading_end])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_CLOSE_ENVS)
    os._exit(1)

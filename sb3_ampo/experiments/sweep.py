"""Carry out a plan's missing runs, on this machine or on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool

from joblib import Parallel, delayed, effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from sb3_ampo.experiments.plan import Cell
from sb3_ampo.experiments.runs import Outcome, Run, execute
from sb3_ampo.experiments.store import RunStore
from sb3_ampo.extras import require


def sweep(plan: list[Cell], store: RunStore, n_jobs: int = -1, scheduler: str | None = None) -> list[str]:
    """Store each missing run as it finishes, and return a line for each that failed."""
    labels = {run.key: cell.agent for cell in plan for run in cell.runs}
    runs = {run.key: run for cell in plan for run in cell.runs}
    # Seed by seed, so that the agents share whatever else the machine is doing.
    missing = sorted((run for run in runs.values() if store.read(run) is None), key=lambda run: run.seed)
    failures = []
    with tqdm(total=len(runs), initial=len(runs) - len(missing), unit="run") as bar:
        for outcome in _locally(missing, n_jobs) if scheduler is None else _on_cluster(missing, scheduler):
            run, path = outcome.run, store.write(outcome, labels[outcome.run.key])
            if outcome.error is not None:
                cause = outcome.error.strip().splitlines()[-1]
                failures.append(f"{labels[run.key]} on {run.env}, seed {run.seed}: {cause} (see {path})")
                bar.write(f"Failed: {failures[-1]}")
            bar.update()
    return failures


def _locally(runs: list[Run], n_jobs: int) -> Iterator[Outcome]:
    pending = {run.key: run for run in runs}
    try:
        parallel = Parallel(min(effective_n_jobs(n_jobs), max(len(runs), 2)), return_as="generator_unordered", batch_size=1)
        for outcome in parallel(delayed(execute)(run) for run in runs):
            del pending[outcome.run.key]
            yield outcome
    except BrokenProcessPool:
        # A worker died outright, and the pool cannot say in which run. From here each run gets a process to itself.
        threads = Parallel(n_jobs, prefer="threads", return_as="generator_unordered", batch_size=1)
        yield from threads(delayed(_isolated)(run) for run in pending.values())


def _isolated(run: Run) -> Outcome:
    with ProcessPoolExecutor(max_workers=1) as pool:
        try:
            return pool.submit(execute, run).result()
        except BrokenProcessPool:
            return Outcome(run, error="The worker process died, as it does on a crash or when memory runs out")


def _on_cluster(runs: list[Run], scheduler: str) -> Iterator[Outcome]:
    distributed = require("distributed", "dask")
    with distributed.Client(scheduler, timeout=10) as client:
        # Runs in one process would share its random generators, and so would not follow their seeds.
        if any(n_threads > 1 for n_threads in client.nthreads().values()):
            raise ValueError("Each Dask worker must have one thread: start them with `dask worker --nthreads 1`")
        futures = {client.submit(execute, run, pure=False): run for run in runs}
        for future in distributed.as_completed(futures):
            run = futures.pop(future)
            try:
                yield future.result()
            except Exception as error:
                yield Outcome(run, error=f"{type(error).__name__}: {error}")

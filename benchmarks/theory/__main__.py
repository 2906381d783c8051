"""Draw every plot into benchmarks/results/theory/, and tabulate the figures behind them."""

from matplotlib.figure import Figure

from benchmarks import RESULTS
from benchmarks.measuring import publish, use_one_thread
from benchmarks.theory import exact_runs, sampled_runs

EXPERIMENTS = {
    "rates": (exact_runs.rates, (10, 3.8)),
    "floor": (exact_runs.floor, (10, 3.8)),
    "states": (sampled_runs.states, (10, 3.4)),
    "width": (sampled_runs.width, (6, 3.8)),
}

use_one_thread()
(RESULTS / "theory").mkdir(parents=True, exist_ok=True)
tables = {"FrozenLake": exact_runs.frozen_lake()}
for name, (experiment, size) in EXPERIMENTS.items():
    figure = Figure(size, layout="constrained")
    tables[name] = experiment(figure)
    figure.savefig(RESULTS / "theory" / f"{name}.png", dpi=90)
publish("theory/summary", tables)

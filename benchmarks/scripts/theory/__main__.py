"""Draw the plots into benchmarks/results/theory/, each with a table. Name some of them to renew only those."""

import sys

from matplotlib.figure import Figure

from benchmarks import RESULTS
from benchmarks.measuring import publish, use_one_thread
from benchmarks.scripts.theory import exact_runs, grid_search, sampled_runs
from sb3_ampo.parsing import choice

EXPERIMENTS = {
    "frozen_lake": (lambda figure: exact_runs.frozen_lake(), None),
    "rates": (exact_runs.rates, (10, 3.8)),
    "floor": (exact_runs.floor, (10, 3.8)),
    "grid_search": (grid_search.search, (10, 3.8)),
    "states": (sampled_runs.states, (10, 3.4)),
    "width": (sampled_runs.width, (6, 3.8)),
}

use_one_thread()
(RESULTS / "theory").mkdir(parents=True, exist_ok=True)
for name in [choice("The experiment", word, EXPERIMENTS) for word in sys.argv[1:]] or EXPERIMENTS:
    experiment, size = EXPERIMENTS[name]
    figure = Figure(size, layout="constrained")
    publish(f"theory/{name}", {name: experiment(figure)})
    if figure.axes:
        figure.savefig(RESULTS / "theory" / f"{name}.png", dpi=90)

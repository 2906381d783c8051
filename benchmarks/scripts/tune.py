"""Search AMPO's options with Optuna, for the best score on the scoreboard's tuning tasks."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.scoring.report import score
from benchmarks.scoring.runs import read_results, run_missing
from benchmarks.scoring.tasks import HELD_OUT, TUNING, Task, find_task
from sb3_ampo.experiments.plan import Agent

# A name with a dot, such as "settings.averaging", is an entry of an option that is a dict.
SPACE: dict[str, BaseDistribution] = {
    "gae_lambda": FloatDistribution(0.7, 0.97),
    "curiosity": FloatDistribution(0.5, 4, log=True),
    "settings.half_life": FloatDistribution(1e4, 1e5, log=True),
    "settings.reach": FloatDistribution(1, 10, log=True),
    "settings.recency": FloatDistribution(0, 2),
    "settings.caution": FloatDistribution(0, 0.5),
}


def with_values(agent: Agent, values: dict[str, Any]) -> Agent:
    options = dict(agent.options)
    for name, value in values.items():
        option, dot, entry = name.partition(".")
        options[option] = options.get(option, {}) | {entry: value} if dot else value
    label = " ".join([agent.label, *(f"{name}={value}" for name, value in values.items())])
    return Agent(label, agent.algorithm, agent.config, options)


def mean_score(agent: Agent, tasks: list[Task], seed: int, path: Path, n_jobs: int) -> float:
    list(run_missing([agent], tasks, range(seed, seed + 1), path, n_jobs))
    returns = {(r.task, r.steps): r.greedy_return for r in read_results(path) if (r.agent, r.seed) == (agent.label, seed)}
    return float(
        np.mean([score(task, returns[task.name, task.steps]) for task in tasks if (task.name, task.steps) in returns])
    )


def main(argv: list[str] | None = None) -> optuna.Study:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a search that it holds goes on")
    parser.add_argument("--agent", default="ampo", help="with the options that stay fixed")
    parser.add_argument("--tasks", nargs="+", type=find_task, default=TUNING, metavar="NAME[:STEPS]")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args(argv)
    if held_out := {task.name for task in args.tasks} & {task.name for task in HELD_OUT}:
        parser.error(f"These tasks are held out from tuning: {', '.join(sorted(held_out))}")
    agent = Agent.parse(args.agent, "defaults")
    args.out.mkdir(parents=True, exist_ok=True)
    storage = JournalStorage(JournalFileBackend(str(args.out / "study.log")))
    study = optuna.create_study(study_name="scoreboard", storage=storage, direction="maximize", load_if_exists=True)
    for _ in range(args.trials):
        trial = study.ask(SPACE)
        # Each trial has its own seed, so that the search cannot fit the luck of one.
        value = mean_score(with_values(agent, trial.params), args.tasks, trial.number, args.out / "runs.csv", args.jobs)
        study.tell(trial, value)
        print(f"Trial {trial.number} scores {value:.3f} with {trial.params}", flush=True)
    print(f"The best is {study.best_value:.3f}, with {study.best_params}. It was partly lucky, so run it on other seeds.")
    return study


if __name__ == "__main__":
    main()

"""Whether more compute buys more return: the scoreboard at multiples of each task's default replay ratio."""

import argparse
from contextlib import closing
from pathlib import Path

from benchmarks import RESULTS
from benchmarks.scoring.report import Board
from benchmarks.scoring.runs import options_on, read_results, run_missing
from benchmarks.scoring.tasks import TUNING, Task, find_task
from sb3_ampo.experiments.agents import make_agent
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.plan import Agent

DEFAULTS = Agent.parse("ampo", "defaults")
MULTIPLES = {"quarter": 0.25, "eightfold": 8}


def scaled_agents(task: Task) -> list[Agent]:
    options = options_on(DEFAULTS, task)
    with closing(make_env(task.env, options, 0)) as env:
        default = make_agent("ampo", env, options, seed=0).replay_ratio
    return [Agent(label, "ampo", "defaults", {"replay_ratio": multiple * default}) for label, multiple in MULTIPLES.items()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", type=find_task, metavar="NAME[:STEPS]", help="the tuning set by default")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--out", type=Path, default=RESULTS, help="its scoreboard/ has the runs at the default ratio")
    args = parser.parse_args(argv)
    tasks, seeds = args.tasks or TUNING, range(args.first_seed, args.first_seed + args.seeds)
    scoreboard, scaled = args.out / "scoreboard" / "runs.csv", args.out / "replay_ratio" / "runs.csv"
    list(run_missing([DEFAULTS], tasks, seeds, scoreboard, args.jobs))
    for task in tasks:
        list(run_missing(scaled_agents(task), [task], seeds, scaled, args.jobs))
    results = [result for path in (scoreboard, scaled) for result in read_results(path) if result.seed in seeds]
    table = Board(
        [result for label in (DEFAULTS.label, *MULTIPLES) for result in results if result.agent == label], tasks
    ).table()
    scaled.with_name("chosen.md" if args.tasks else "tuning.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()

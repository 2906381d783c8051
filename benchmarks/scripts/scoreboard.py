"""Run agents on many short tasks, and print one score for each agent."""

import argparse
from pathlib import Path

from benchmarks import RESULTS
from benchmarks.scoring.report import Board
from benchmarks.scoring.runs import read_results, run_missing
from benchmarks.scoring.tasks import SETS, find_task
from sb3_ampo.experiments.plan import Agent


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--set", choices=SETS, default="tuning", help="run the held-out set only to report")
    which.add_argument("--tasks", nargs="+", metavar="NAME[:STEPS]", help="tasks of either set")
    parser.add_argument("--agent", action="append", help="as in `sb3-ampo compare`, and repeatable; ampo by default")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1, help="runs at a time; one for each core by default")
    parser.add_argument("--out", type=Path, default=RESULTS / "scoreboard", help="runs that it has are not repeated")
    parser.add_argument("--report", action="store_true", help="run nothing; without --agent, show every agent in --out")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    path, seeds = args.out / "runs.csv", range(args.first_seed, args.first_seed + args.seeds)
    try:
        tasks = [find_task(name) for name in args.tasks] if args.tasks else SETS[args.set]
        agents = [Agent.parse(text, "defaults") for text in args.agent or ["ampo"]]
        labels = [agent.label for agent in agents]
        if len(set(labels)) < len(labels):
            raise ValueError(f"Each agent needs a label of its own; got {labels}")
        for result in () if args.report else run_missing(agents, tasks, seeds, path, args.jobs):
            print(f"{result.agent}, {result.task}: {result.greedy_return:.4g} in {result.cpu_seconds:.0f} s", flush=True)
        results = [result for result in read_results(path) if result.seed in seeds]
        if args.agent or not args.report:
            results = [result for label in labels for result in results if result.agent == label]
        board = Board(results, tasks)
    except ValueError as error:
        parser.error(str(error))
    name = "chosen" if args.tasks else args.set
    (args.out / f"{name}.md").write_text(board.table(), encoding="utf-8")
    board.plot(args.out / f"{name}.png")
    print(f"\n{board.table()}")
    return int(board.runs.failed.any())


if __name__ == "__main__":
    raise SystemExit(main())

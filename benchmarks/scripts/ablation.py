"""What each mechanism buys: the change of the score when it alone is switched off."""

import argparse
from dataclasses import replace
from pathlib import Path

from torch.nn import ReLU
from torch.optim import Adam

from benchmarks import RESULTS
from benchmarks.scoring.report import Board, estimate
from benchmarks.scoring.runs import read_results, run_missing
from benchmarks.scoring.tasks import Task, find_task
from sb3_ampo.experiments.plan import Agent
from sb3_ampo.experiments.report import markdown_table
from sb3_ampo.learning.settings import ARGUMENTS, TUNED

# Tuning tasks for each of the defaults' two columns. Budgets are short, since every switch has to run them all.
TASKS = {
    "Other actions": "CartPole LunarLander:25000 FrozenLake MaskedTaxi DeepSea:40000 Breakout:15000",
    "A Box of floats": "Thermal:20000 Joints:10000 Pendulum:8000 MountainCarContinuous:15000 Portfolio:20000 "
    "HalfCheetah:25000 walker-run:20000",
}
OPTIONS = {
    "replay_size=0": "replay_size=0",
    "curiosity=0": "curiosity=0",
    "score_decay=0": "score_decay=0",
    "advantage_clip=None": "advantage_clip=none",
    "normalize_advantage=False": "normalize_advantage=false",
    "baseline=False": "baseline=false",
    "step_size=0.3": "step_size=0.3",
    'state_weighting="discounted"': "state_weighting=discounted",
    "layer_norm=False": "policy_kwargs={layer_norm: false}",
}
FOR_EXTRACTORS = {
    "normalize_observations=False": "policy_kwargs={normalize_observations: false}",
    "Both": "policy_kwargs={layer_norm: false, normalize_observations: false}",
    "ortho_init=False": "policy_kwargs={ortho_init: false}",
}
NO_PART_OF_A_GAUSSIAN = ("baseline=False", "stray_share")
SETTINGS = [
    "reach",
    "stray_share",
    "recency",
    "forgetting",
    "averaging",
    "caution",
    "ratio_power",
    "levelling",
    "shrinkage",
    "wariness",
    "zoom",
]
DEFAULTS = Agent.parse("ampo label=defaults", "defaults")
# A step of SOAP is 8 times as long. Only a Box's default rate is the same on every task, so only there can Adam's match it.
ADAM = Agent(
    "Adam for SOAP",
    "ampo",
    "defaults",
    {"policy_kwargs": {"optimizer_class": Adam}, "learning_rate": 8 * ARGUMENTS["learning_rate"][True]},
)


def switched_off(name: str) -> Agent:
    """:param name: a key of ``OPTIONS`` or ``FOR_EXTRACTORS``, a setting, or ``"tanh"``"""
    if name == "tanh":
        return replace(DEFAULTS, label=name, options={"policy_kwargs": {"activation_fn": ReLU}})
    text = (OPTIONS | FOR_EXTRACTORS).get(name) or f"settings={{{name}: {TUNED[name].off:.0f}}}"
    return replace(Agent.parse(f"ampo {text}", "defaults"), label=name)


def switches(continuous: bool) -> list[Agent]:
    """An agent for each mechanism that is on for this kind of action."""
    names = [*OPTIONS, *(name for name in SETTINGS if TUNED[name][continuous] != TUNED[name].off)]
    agents = [switched_off(name) for name in names if not (continuous and name in NO_PART_OF_A_GAUSSIAN)]
    return [*agents, ADAM] if continuous else agents


def table(path: Path, tasks: list[Task], seed: int) -> str:
    results = read_results(path)
    other_seed = [
        result._replace(agent="Nothing but the seed")
        for result in results
        if (result.agent, result.seed) == (DEFAULTS.label, seed + 1)
    ]
    scores = Board([result for result in results if result.seed == seed] + other_seed, tasks).scores.droplevel("steps")
    changes = scores.drop(columns=DEFAULTS.label).sub(scores[DEFAULTS.label], axis=0)
    rows = [[str(label), estimate(change, "+"), *map("{:+.2f}".format, change)] for label, change in changes.items()]
    return markdown_table(["Switch", "Mean, and its 95% interval over tasks", *changes.index], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--out", type=Path, default=RESULTS / "ablation", help="runs that it has are not repeated")
    args = parser.parse_args(argv)
    path, seed, sections = args.out / "runs.csv", args.seed, []
    for continuous, (kind, names) in enumerate(TASKS.items()):
        tasks = [find_task(name) for name in names.split()]
        list(run_missing([DEFAULTS], tasks, range(seed, seed + 2), path, args.jobs))
        list(run_missing(switches(bool(continuous)), tasks, range(seed, seed + 1), path, args.jobs))
        sections.append(f"## {kind}\n\n{table(path, tasks, seed)}")
    text = "\n".join([f"The change of each task's score when one mechanism is switched off, on seed {seed}.\n", *sections])
    (args.out / "prices.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()

"""Scores from returns, and their table and plot."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import RESULTS
from benchmarks.scoring.runs import Result
from benchmarks.scoring.tasks import Task

BASELINES = RESULTS / "scoreboard" / "baselines.csv"
WORST_SCORE = -1.0  # so that one task cannot outweigh the rest
_RESAMPLES = 10_000


@cache
def baselines() -> dict[str, float]:
    """The return that scores 0: the better of acting at random and doing nothing."""
    with BASELINES.open(newline="", encoding="utf-8") as file:
        return {row["task"]: max(float(row["random"]), float(row["idle"])) for row in csv.DictReader(file)}


def score(task: Task, greedy_return: float) -> float:
    """0 at the baseline and 1 at the reference. A failed run gets the worst score."""
    baseline = baselines()[task.name]
    return float(np.fmax((greedy_return - baseline) / (task.reference - baseline), WORST_SCORE))


def interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% percentile-bootstrap interval of the mean over tasks."""
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return (low, high) if len(values) > 1 else (np.nan, np.nan)


class Board:
    """The results on some tasks, as means over seeds. Agents are compared on the tasks that all of them have."""

    def __init__(self, results: list[Result], tasks: list[Task]) -> None:
        by_budget = {(task.name, task.steps): task for task in tasks}
        rows = [
            result._asdict() | {"score": score(task, result.greedy_return), "failed": result.failed}
            for result in results
            if (task := by_budget.get((result.task, result.steps)))
        ]
        if not rows:
            raise ValueError("There are no runs of these agents on these tasks and seeds")
        self.runs = pd.DataFrame(rows)
        self.agents = list(self.runs.agent.unique())
        self.tasks = by_budget
        self.scores, self.seconds = self._means("score").dropna(), self._means("cpu_seconds")

    def _means(self, figure: str) -> pd.DataFrame:
        """A row for each task and budget, and a column for each agent."""
        return self.runs.groupby(["task", "steps", "agent"])[figure].mean().unstack("agent")[self.agents]

    def cpu_minutes(self, agent: str) -> float:
        return self.seconds.loc[self.scores.index, agent].sum() / 60

    def table(self) -> str:
        rows = [["Task", "Steps", "Baseline", "Reference", *self.agents]]
        for (name, steps), task in self.tasks.items():
            runs = self.runs[(self.runs.task == name) & (self.runs.steps == steps)]
            cells = [_cell(runs[runs.agent == agent]) for agent in self.agents]
            rows.append([name, f"{steps:,}", f"{baselines()[name]:.4g}", f"{task.reference:g}", *cells])
        rows += [[name, "", "", "", *cells] for name, cells in self._totals().items()]
        rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        legend = (
            "A cell has the greedy return, its score in brackets, and the CPU seconds in `learn`, as means over seeds.\n"
            "The 95% intervals resample the tasks. They say how far the score might move on other tasks like these,\n"
            "and not how far it would move on other seeds. A difference is paired by task."
        )
        return "\n".join([*lines, "", legend, ""])

    def _totals(self) -> dict[str, list[str]]:
        scores, totals = self.scores, {}
        if len(scores):
            totals[f"Score on {len(scores)} tasks"] = [estimate(scores[agent], "") for agent in self.agents]
            if others := self.agents[1:]:
                totals["Less the first agent's"] = ["", *(estimate(scores[a] - scores[self.agents[0]], "+") for a in others)]
            totals["CPU minutes on those"] = [f"{self.cpu_minutes(agent):.1f}" for agent in self.agents]
        for name, column in (("Seeds", "seed"), ("Commits", "commit")):
            totals[name] = [" ".join(map(str, self.runs[self.runs.agent == a][column].unique())) for a in self.agents]
        return totals

    def plot(self, path: Path) -> None:
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for agent in self.agents if len(self.scores) else ():
            minutes, scores = self.cpu_minutes(agent), self.scores[agent].to_numpy()
            (point,) = axes.plot(minutes, scores.mean(), "o", label=agent)
            axes.vlines(minutes, *interval(scores), color=point.get_color())
            axes.legend(loc="lower center")
        axes.set(xlabel=f"CPU minutes for {len(self.scores)} tasks", ylabel="Score, with its 95% interval over tasks")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        figure.savefig(path, dpi=130)


def _cell(runs: pd.DataFrame) -> str:
    if runs.empty:
        return "-"
    if runs.failed.any():
        return f"{runs.failed.sum()} of {len(runs)} failed ({runs.score.mean():.2f})"
    return f"{runs.greedy_return.mean():7.4g} ({runs.score.mean():5.2f}) {runs.cpu_seconds.mean():3.0f} s"


def estimate(values: pd.Series, sign: str) -> str:
    low, high = interval(values.to_numpy())
    return f"{values.mean():{sign}.3f} [{low:{sign}.2f}, {high:{sign}.2f}]"

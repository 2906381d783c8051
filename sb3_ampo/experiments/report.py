"""A comparison's tables, plots and record of settings, from its stored runs."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ampo.experiments.plan import Cell
from sb3_ampo.experiments.plots import Curves, plot_curves
from sb3_ampo.experiments.runs import THRESHOLD_EPISODES
from sb3_ampo.experiments.statistics import CURVE_POINTS, curve, interquartile_mean, interval, measure
from sb3_ampo.experiments.store import RESULT_FORMAT_VERSION, RunStore, write_text

_COLUMNS = {
    "area_under_curve": "Area under curve",
    "greedy_return": "Greedy",
    "sampled_return": "Sampled",
    "steps_to_threshold": "Steps to threshold",
    "seconds_to_threshold": "Seconds to threshold",
    "steps_per_second": "Steps/s",
}
_LEGEND = (
    "Figures are interquartile means over seeds. The final return is the training return over the last fifth of a run, with "
    "its 95% bootstrap interval. The area under the curve is divided by the budget, so it is a return too. A threshold is "
    f"reached when {THRESHOLD_EPISODES} episodes in a row average it; a run that never does counts whole.\n"
)


def write_report(plan: list[Cell], store: RunStore) -> str:
    """Write the report's files into the store's folder, and return the Markdown summary."""
    finished = [(cell, [result for run in cell.runs if (result := store.read(run))]) for cell in plan]
    figures = [[measure(result, cell.threshold) for result in results] for cell, results in finished]
    rows = [
        {"env": cell.env, "agent": cell.agent, "seed": result["settings"]["seed"]} | measured
        for (cell, results), of_cell in zip(finished, figures, strict=True)
        for result, measured in zip(results, of_cell, strict=True)
    ]
    summary = _summary(plan, figures)
    write_text(store.folder / "summary.md", summary)
    write_text(store.folder / "settings.json", json.dumps(_settings(finished), indent=1) + "\n")
    if rows:
        _write_csv(store.folder / "runs.csv", rows)
        for unit in ("steps", "seconds"):
            curves = [_curves(cell, results, unit) for cell, results in finished if results]
            plot_curves(curves, unit, store.folder / f"curves_{unit}.png")
    return summary


def _curves(cell: Cell, results: list[dict[str, Any]], unit: str) -> Curves:
    """Up to where the longest run ends. A run that stopped sooner keeps its last return."""
    horizon = max(result[unit] * min(cell.runs[0].timesteps / result["steps"], 1) for result in results)
    returns = [
        curve(np.array(r["episodes"][unit], float), np.array(r["episodes"]["returns"], float), horizon) for r in results
    ]
    return Curves(cell.env, cell.agent, np.arange(1, CURVE_POINTS + 1) * horizon / CURVE_POINTS, np.array(returns))


def _summary(plan: list[Cell], figures: list[list[dict[str, Any]]]) -> str:
    header = ["Env", "Agent", "Runs", "Final return", "95% interval", *_COLUMNS.values(), "Reached"]
    rows = []
    for cell, measured in zip(plan, figures, strict=True):
        row = [_markdown_text(cell.env), _markdown_text(cell.agent), f"{len(measured)}/{len(cell.runs)}"]
        if measured:
            columns = {name: np.array([run[name] for run in measured], dtype=float) for name in measured[0]}
            low, high = interval(columns["final_return"])
            row += [_number(interquartile_mean(columns["final_return"])), f"[{_number(low)}, {_number(high)}]"]
            row += [_number(interquartile_mean(columns[name])) for name in _COLUMNS]
            if cell.threshold is not None:
                row.append(f"{columns['reached_threshold'].sum():.0f}/{len(measured)} at {cell.threshold:g}")
        rows.append(row + ["n/a"] * (len(header) - len(row)))
    return f"{markdown_table(header, rows)}\n{_LEGEND}"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _number(value: float) -> str:
    return "n/a" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _markdown_text(text: str) -> str:
    # An underscore inside a word is not emphasis, and option names are full of them.
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))


def _settings(finished: list[tuple[Cell, list[dict[str, Any]]]]) -> dict[str, Any]:
    versions = {json.dumps(result["versions"]) for _, results in finished for result in results}
    cells = [
        {"agent": cell.agent, "threshold": cell.threshold, "seeds": [run.seed for run in cell.runs]}
        | {name: value for name, value in vars(cell.runs[0]).items() if name != "seed"}
        for cell, _ in finished
    ]
    return {
        "format_version": RESULT_FORMAT_VERSION,
        "versions": [json.loads(text) for text in sorted(versions)],
        "cells": cells,
    }


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    content = io.StringIO()
    writer = csv.DictWriter(content, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_value(value) for name, value in row.items()} for row in rows)
    write_text(path, content.getvalue())


def _csv_value(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return f"{value:.7g}" if isinstance(value, float) else value

"""A comparison's tables, plots and record of settings, from its stored runs."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ampo.experiments.files import write_text
from sb3_ampo.experiments.plan import Cell
from sb3_ampo.experiments.plots import Curves, plot_curves
from sb3_ampo.experiments.runs import THRESHOLD_EPISODES, Run
from sb3_ampo.experiments.statistics import CURVE_POINTS, curve, interval, measure
from sb3_ampo.experiments.store import RESULT_FORMAT_VERSION, RunStore, slug

_COLUMNS = {
    "final_return": "Final return",
    "area_under_curve": "Area under curve",
    "greedy_return": "Greedy",
    "sampled_return": "Sampled",
    "steps_to_threshold": "Steps to threshold",
    "seconds_to_threshold": "Seconds to threshold",
    "steps_per_second": "Steps/s",
}
_INTERVALS = {"final_return": "95% interval", "greedy_return": "Greedy interval"}
_LEGEND = (
    "Figures are means over seeds, and intervals are 95% intervals of those means. The final return is the training return "
    "over the last fifth of a run. The area under the curve is divided by the budget, so it is a return too. "
    f"A threshold is reached when {THRESHOLD_EPISODES} episodes in a row average it."
)
# Each is added if the table holds its key.
_NOTES = {
    "| > ": "A figure with > is too low, since some run ended before it reached the threshold.",
    " cut) |": "A cut episode did not end and was stopped, so its return is only a part.",
    "(may be cut) |": "Some stored runs do not say whether their evaluation episodes ended.",
    "| seeds agree |": "Seeds that all score the same do not show how much another might differ.",
    "| Success rate |": "The success rate is the share of all greedy episodes that ended with `is_success`.",
}


def write_report(plan: list[Cell], store: RunStore) -> str:
    """Write the report's files into the store's folder, and return the Markdown summary."""
    with store.lock:
        finished = [(cell, [result for run in cell.runs if (result := store.read(run))]) for cell in plan]
        figures = [[measure(result, cell.threshold) for result in results] for cell, results in finished]
        summary = _summary(plan, figures) + _failures(plan, store)
        write_text(store.folder / "summary.md", summary)
        write_text(store.folder / "settings.json", json.dumps(_settings(finished), indent=1) + "\n")
        _write_earlier(plan, store)
        _write_details(finished, figures, store.folder)
    return summary


def _write_details(
    finished: list[tuple[Cell, list[dict[str, Any]]]], figures: list[list[dict[str, Any]]], folder: Path
) -> None:
    rows = [
        {"env": cell.env, "agent": cell.agent, "seed": result["settings"]["seed"]} | measured
        for (cell, results), of_cell in zip(finished, figures, strict=True)
        for result, measured in zip(results, of_cell, strict=True)
    ]
    if not rows:  # what an earlier report left would pass for this one's
        for name in ("runs.csv", "curves_steps.png", "curves_seconds.png"):
            (folder / name).unlink(missing_ok=True)
        return
    _write_csv(folder / "runs.csv", rows)
    for unit in ("steps", "seconds"):
        curves = [_curves(cell, results, unit) for cell, results in finished if results]
        plot_curves(curves, unit, folder / f"curves_{unit}.png")


def _write_earlier(plan: list[Cell], store: RunStore) -> None:
    """The stored runs that other code made get a table of their own."""
    groups = defaultdict(list)
    for result in store.read_earlier(run for cell in plan for run in cell.runs):
        groups[json.dumps([result["settings"] | {"seed": 0}, result["code"]], sort_keys=True)].append(result)
    path, of_env = store.folder / "earlier.md", {slug(cell.env): cell for cell in plan}
    if not groups:
        path.unlink(missing_ok=True)
        return
    cells, figures = [], []
    for results in groups.values():
        first, cell = results[0], of_env[slug(results[0]["settings"]["env"])]
        made_by = ", ".join(f"{name} {digest}" for name, digest in first["code"].items())
        label = f"{first['label']} ({first['settings']['timesteps']:,} steps; {made_by})"
        cells.append(
            replace(cell, env=first["settings"]["env"], agent=label, runs=[Run(**result["settings"]) for result in results])
        )
        figures.append([measure(result, cell.threshold) for result in results])
    write_text(path, f"Stored runs that other code made. They are no part of summary.md.\n\n{_summary(cells, figures)}")


def _curves(cell: Cell, results: list[dict[str, Any]], unit: str) -> Curves:
    """Up to where the longest run ends. A run that stopped sooner keeps its last return."""
    lengths = [result[unit] * min(cell.runs[0].timesteps / result["steps"], 1) for result in results]
    horizon = max(lengths)
    returns = [
        curve(np.array(result["episodes"][unit], float), np.array(result["episodes"]["returns"], float), length, horizon)
        for result, length in zip(results, lengths, strict=True)
    ]
    return Curves(cell.env, cell.agent, np.arange(1, CURVE_POINTS + 1) * horizon / CURVE_POINTS, np.array(returns))


def _summary(plan: list[Cell], figures: list[list[dict[str, Any]]]) -> str:
    rows = [_row(cell, measured) for cell, measured in zip(plan, figures, strict=True)]
    titles = [title for name in _COLUMNS for title in (_COLUMNS[name], _INTERVALS.get(name)) if title]
    with_success = any("Success rate" in row for row in rows)
    header = ["Env", "Agent", "Runs", *titles, "Reached", *(["Success rate"] if with_success else [])]
    table = markdown_table(header, [[row.get(title, "n/a") for title in header] for row in rows])
    return f"{table}\n{' '.join([_LEGEND, *(note for key, note in _NOTES.items() if key in table)])}\n"


def _row(cell: Cell, measured: list[dict[str, Any]]) -> dict[str, str]:
    row = {"Env": _markdown_text(cell.env), "Agent": _markdown_text(cell.agent), "Runs": f"{len(measured)}/{len(cell.runs)}"}
    if not measured:
        return row
    columns = {name: np.array([run[name] for run in measured], dtype=float) for name in measured[0]}
    row |= {title: _number(columns[name].mean()) for name, title in _COLUMNS.items()}
    row |= {title: _interval_text(columns[name]) for name, title in _INTERVALS.items()}
    for mode in ("greedy", "sampled"):
        if n_cut := np.nansum(columns[f"{mode}_cut"]):
            row[_COLUMNS[f"{mode}_return"]] += f" ({n_cut:.0f}/{len(measured) * cell.runs[0].eval_episodes} cut)"
        elif np.isnan(columns[f"{mode}_cut"]).any() and not cell.has_time_limit:
            row[_COLUMNS[f"{mode}_return"]] += " (may be cut)"
    if cell.threshold is not None:
        row["Reached"] = f"{columns['reached_threshold'].sum():.0f}/{len(measured)} at {cell.threshold:g}"
        if not columns["reached_threshold"].all():
            row |= {title: f"> {row[title]}" for name, title in _COLUMNS.items() if name.endswith("to_threshold")}
    if not np.isnan(columns["success_rate"]).all():
        # An env may report only its successes, so a seed that never saw the key had none.
        row["Success rate"] = f"{np.nan_to_num(columns['success_rate']).mean():.0%}"
    return row


def _interval_text(values: np.ndarray) -> str:
    low, high = interval(values)
    return "n/a" if np.isnan(low) else "seeds agree" if np.ptp(values) == 0 else f"[{_number(low)}, {_number(high)}]"


def _failures(plan: list[Cell], store: RunStore) -> str:
    lines = [
        f"- {_markdown_text(f'Failed: {cell.agent} on {cell.env}, seed {run.seed}: {cause}')}\n"
        for cell in plan
        for run in cell.runs
        if (cause := store.failure(run)) is not None
    ]
    return "".join(["\n", *lines]) if lines else ""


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
        | {name: value for name, value in asdict(cell.runs[0]).items() if name != "seed"}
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

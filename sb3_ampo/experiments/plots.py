"""Learning curves with confidence bands, one panel for each env."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_ampo.experiments.files import writing
from sb3_ampo.experiments.statistics import interval


@dataclass
class Curves:
    env: str
    agent: str
    positions: np.ndarray  # (points,)
    returns: np.ndarray  # (seeds, points)


def plot_curves(curves: list[Curves], unit: str, path: Path) -> None:
    envs, agents = list(dict.fromkeys(c.env for c in curves)), list(dict.fromkeys(c.agent for c in curves))
    n_columns = len(envs) if len(envs) <= 3 else min(math.ceil(len(envs) / 2), 5)
    n_rows = math.ceil(len(envs) / n_columns)
    figure = Figure(figsize=(max(3.6 * n_columns, 7), 3 * n_rows + 0.6 + 0.25 * (len(agents) // 3)), layout="constrained")
    panels = {env: figure.add_subplot(n_rows, n_columns, index + 1) for index, env in enumerate(envs)}
    lines = {}
    for entry in curves:
        panel, index = panels[entry.env], agents.index(entry.agent)
        style = ("-", "--", ":")[index // 10 % 3]
        (lines[entry.agent],) = panel.plot(entry.positions, entry.returns.mean(0), style, color=f"C{index % 10}")
        panel.fill_between(entry.positions, *interval(entry.returns), color=f"C{index % 10}", alpha=0.15, linewidth=0)
    for env, panel in panels.items():
        panel.set_title(env, parse_math=False, fontfamily=_fonts_for(env))
        panel.set(xlabel=unit, ylabel="training return")
        panel.grid(alpha=0.3)
        if unit == "steps":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    # The labels go in afterwards: Matplotlib would hide one that starts with an underscore.
    legend = figure.legend(list(lines.values()), ["-"] * len(lines), loc="outside lower center", ncols=3, frameon=False)
    for text, agent in zip(legend.get_texts(), lines, strict=True):
        text.set(text=textwrap.fill(agent, 36), parse_math=False, fontfamily=_fonts_for(agent))
    with writing(path) as temporary:
        figure.savefig(temporary, dpi=90)


def _fonts_for(text: str) -> list[str]:
    """Matplotlib takes each character from the first font that has it, and warns if none does."""
    installed = {font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    return rcParams["font.family"] + ([] if text.isascii() else sorted(installed - {"Last Resort High-Efficiency"}))

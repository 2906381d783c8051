"""Exact iterations beside their bounds. Each function draws on a figure and returns a table."""

from functools import partial

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from sb3_ampo import exact
from sb3_ampo.experiments.report import markdown_table
from sb3_ampo.schedules import Geometric

MAPS = ("entropy", "l2", "tsallis:0.5", "tsallis:1.5", "hyperbolic:1")
MDP = exact.random_mdp(20, 4, gamma=0.9, seed=0)
ROUNDING = 1e-13


def slowest_geometric(mdp: exact.TabularMDP) -> Geometric:
    """From 1, at the least ratio that the theorems allow."""
    nu = exact.mismatch(mdp)
    return Geometric(1.0, nu / (nu - 1))


def first_below(gaps: np.ndarray, level: float) -> float:
    return float(np.argmax(gaps < level)) if gaps.min() < level else np.inf


def rates(figure: Figure, n_iterations: int = 1000) -> str:
    constant, geometric = figure.subplots(1, 2)
    counts, rows = np.arange(1, n_iterations + 1), []
    for index, spec in enumerate(MAPS):
        steady, growing = (exact.ampo(MDP, spec, step, n_iterations) for step in (1.0, slowest_geometric(MDP)))
        mean_gaps, mean_bound = steady.gaps[:-1].cumsum() / counts, exact.average_gap_bound(steady)
        last_bound = exact.last_gap_bound(growing)
        constant.loglog(counts, mean_gaps, f"C{index}", label=spec)
        constant.loglog(counts, mean_bound, f"C{index}--")
        geometric.semilogy(growing.gaps.clip(min=ROUNDING), f"C{index}")
        geometric.semilogy(last_bound, f"C{index}--")
        reached = [f"{first_below(gaps, 1e-6):g}" for gaps in (growing.gaps, last_bound)]
        rows.append([spec, f"{mean_bound[-1] / mean_gaps[-1]:.0f}", *reached])
    constant.set(title="Constant step (dashed: the bound)", xlabel="iteration", ylabel="mean gap so far")
    geometric.set(title=f"Geometric step, ν = {exact.mismatch(MDP):.1f}", xlabel="iteration", ylabel="gap")
    constant.legend()
    return markdown_table(["Map", "Constant: bound / mean gap", "Geometric: iterations to 1e-6", "The bound's"], rows)


def floor(figure: Figure, n_iterations: int = 400, n_seeds: int = 5) -> str:
    errors, (linear, features) = np.logspace(-6, -1, 6), exact.random_linear_mdp(20, 4, 8, seed=0)
    runs = {
        "AMPO": (partial(exact.ampo, MDP, "entropy", slowest_geometric(MDP), n_iterations), exact.last_gap_bound),
        "NPG": (partial(exact.npg, linear, features, slowest_geometric(linear), n_iterations), exact.npg_gap_bound),
    }
    rows = []
    for panel, (name, (run, bound)) in zip(figure.subplots(1, 2), runs.items(), strict=True):
        columns = []
        for kind, persistent in (("drawn afresh", False), ("persistent", True)):
            traces = [
                [run(error=error, persistent_error=persistent, seed=seed) for seed in range(n_seeds)] for error in errors
            ]
            columns.append(np.array([np.mean([trace.gaps[-100:] for trace in seeds]) for seeds in traces]).clip(min=ROUNDING))
            panel.loglog(errors, columns[-1], "o-", label=kind)
        columns.append([np.mean([bound(trace)[-1] for trace in seeds]) for seeds in traces])
        panel.loglog(errors, columns[-1], "C1--", label="bound, of the persistent runs")
        panel.set(title=name, xlabel="injected mean squared error", ylabel="gap over the last 100 iterations")
        panel.legend()
        rows += [[name, *(f"{value:.1e}" for value in row)] for row in zip(errors, *columns, strict=True)]
    return markdown_table(["Algorithm", "Error", "Gap, drawn afresh", "Gap, persistent", "Bound"], rows)


def frozen_lake() -> str:
    mdp = exact.TabularMDP.from_env(gym.make("FrozenLake-v1"), gamma=0.9, start=np.full(16, 1 / 16))
    steps = {"constant": (1.0, 5000), "ratio 1/γ": (Geometric(1.0, 1 / 0.9), 200)}
    rows = [[spec, *(f"{first_below(exact.ampo(mdp, spec, *run).gaps, 1e-9):g}" for run in steps.values())] for spec in MAPS]
    return markdown_table(["Iterations to a gap of 1e-9 (inf: over 5,000)", *steps], rows)

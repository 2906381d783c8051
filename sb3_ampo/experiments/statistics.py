"""What is measured of one run, and how seeds are combined."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import stats

from sb3_ampo.experiments.runs import THRESHOLD_EPISODES

CURVE_POINTS = 50


def measure(result: dict[str, Any], threshold: float | None) -> dict[str, Any]:
    """One run's figures, with NaN for those that it does not show.

    A run that never reaches the threshold counts all its steps and seconds, which is less than it needs.
    """
    steps, seconds, returns = (np.array(result["episodes"][name], dtype=float) for name in ("steps", "seconds", "returns"))
    budget = min(result["settings"]["timesteps"], result["steps"])
    stopped_early = budget < result["settings"]["timesteps"]
    # An agent with long rollouts overshoots the budget, and gets no credit for that.
    within = steps <= budget
    steps, seconds, returns = steps[within], seconds[within], returns[within]
    last_fifth, means = returns[steps > 0.8 * budget], curve(steps, returns, budget, budget)
    figures = {
        "final_return": float(np.mean(last_fifth) if last_fifth.size else means[-1]),
        "area_under_curve": np.nan if stopped_early else float(means.mean()),
        "greedy_return": float(np.mean(result["greedy"])),
        "sampled_return": float(np.mean(result["sampled"])),
        "steps": result["steps"],
        "seconds": result["seconds"],
        "steps_per_second": result["steps"] / result["seconds"],
    }
    of_evaluation = {
        "success_rate": float(np.mean(result["successes"])) if result["successes"] else None,
        "greedy_cut": result["greedy_cut"],
        "sampled_cut": result["sampled_cut"],
    }
    if threshold is None:
        return figures | dict.fromkeys(("reached_threshold", "steps_to_threshold", "seconds_to_threshold")) | of_evaluation
    windows = sliding_window_view(returns, THRESHOLD_EPISODES).mean(1) if returns.size >= THRESHOLD_EPISODES else returns[:0]
    hits = np.flatnonzero(windows >= threshold) + THRESHOLD_EPISODES - 1
    return figures | {
        "reached_threshold": bool(hits.size),
        "steps_to_threshold": steps[hits[0]] if hits.size else budget,
        "seconds_to_threshold": seconds[hits[0]] if hits.size else result["seconds"] * budget / result["steps"],
        **of_evaluation,
    }


def curve(ends: np.ndarray, returns: np.ndarray, length: float, horizon: float) -> np.ndarray:
    """The mean return of the episodes that end in each of ``CURVE_POINTS`` equal parts of the horizon.

    A part in which none ends repeats the one before it, or the first that has any. If episodes ceased to end long before
    the run's ``length``, the agent was stuck in one, and the parts from then on are NaN.
    """
    ends, returns = ends[ends <= horizon], returns[ends <= horizon]
    if not ends.size:
        return np.full(CURVE_POINTS, np.nan)
    parts = np.clip(np.ceil(ends * CURVE_POINTS / horizon).astype(int) - 1, 0, CURVE_POINTS - 1)
    counts = np.bincount(parts, minlength=CURVE_POINTS)
    source = np.maximum.accumulate(np.where(counts > 0, np.arange(CURVE_POINTS), parts[0]))
    means = np.bincount(parts, returns, CURVE_POINTS)[source] / counts[source]
    if length - ends[-1] > max(length / 5, 2 * np.diff(ends, prepend=0).max()):
        means[parts[-1] + 1 :] = np.nan
    return means


def interval(values: ArrayLike) -> tuple[Any, Any]:
    """A 95% interval of the mean over seeds, which are the first axis. NaN for one seed.

    It is Student's, which is too short on the side of a skewed score's long tail. That side gains the Cornish-Fisher term.
    """
    values = np.asarray(values, dtype=float)
    if (n := len(values)) < 2:
        return values[0] * np.nan, values[0] * np.nan
    mean, spread, t = values.mean(0), values.std(0, ddof=1), stats.t.ppf(0.975, n - 1)
    cubes = (((values - mean) / np.where(spread > 0, spread, 1)) ** 3).sum(0)
    skewness = cubes * n / ((n - 1) * (n - 2)) if n > 2 else 0
    tail, error = skewness * (2 * t**2 + 1) / (6 * np.sqrt(n)), spread / np.sqrt(n)
    return mean - (t + np.maximum(-tail, 0)) * error, mean + (t + np.maximum(tail, 0)) * error

"""A search for the best mirror map on random grid worlds, by the exact iteration with noisy Q-values."""

from functools import cache

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from matplotlib.figure import Figure

from sb3_ampo import exact
from sb3_ampo.experiments.map_plots import draw_maps
from sb3_ampo.experiments.map_search import verdict
from sb3_ampo.experiments.report import markdown_table
from sb3_ampo.mirror_maps.search import search_maps

SEARCH_SEEDS, FRESH_SEEDS = range(4), range(100, 130)
SIZE, GAMMA, N_ITERATIONS = 6, 0.95, 25
# Without noise the largest step is best under every map, which leaves nothing to find.
ERROR = 1e-4
# A map's scale is a step size, which the search can choose. So each rival's step is tuned, on the same worlds.
SEARCH_STEP, RIVAL_STEPS = 100.0, np.logspace(0, 4, 17)


@cache
def world(seed: int) -> exact.TabularMDP:
    env = gym.make("FrozenLake-v1", desc=generate_random_map(SIZE, seed=seed))
    return exact.TabularMDP.from_env(env, GAMMA, np.full(SIZE**2, 1 / SIZE**2))


def shares(spec: str, step_size: float, seeds: range) -> np.ndarray:
    """For each world, the mean value over the run, as a percentage of the optimum."""
    traces = [exact.ampo(world(seed), spec, step_size, N_ITERATIONS, error=ERROR, seed=seed) for seed in seeds]
    return np.array([100 * trace.values[1:].mean() / trace.mdp.optimal_value for trace in traces])


def search(figure: Figure) -> str:
    scores = search_maps(lambda specs: [shares(spec, SEARCH_STEP, SEARCH_SEEDS).mean() for spec in specs], 6, 14, 14)
    found, best = next(iter(scores.items()))
    fresh = shares(found, SEARCH_STEP, FRESH_SEEDS)
    rows = [[found, f"{SEARCH_STEP:.3g}", f"{best:.1f}", f"{fresh.mean():.1f}", ""]]
    for rival in ("entropy", "l2"):
        tuned, step = max((shares(rival, step, SEARCH_SEEDS).mean(), step) for step in RIVAL_STEPS)
        its_fresh = shares(rival, step, FRESH_SEEDS)
        rows.append([rival, f"{step:.3g}", f"{tuned:.1f}", f"{its_fresh.mean():.1f}", verdict(fresh, its_fresh)])
    draw_maps(figure, [found, "entropy", "l2"])
    return markdown_table(["Map", "Step", "% of the optimum, search's worlds", "Fresh worlds", "The found map there"], rows)

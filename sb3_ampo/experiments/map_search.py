"""A search for a task's mirror map on ``compare``'s engine, and the test of its result on fresh seeds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_ampo.experiments.files import write_text
from sb3_ampo.experiments.map_plots import plot_maps
from sb3_ampo.experiments.options import count
from sb3_ampo.experiments.plan import Agent, Cell, make_plan
from sb3_ampo.experiments.report import markdown_table, write_report
from sb3_ampo.experiments.statistics import interval, measure
from sb3_ampo.experiments.store import RunStore
from sb3_ampo.parsing import choice


class MapTrials:
    """One agent on one env, under different maps. A map's score is its mean area under the learning curve.

    :param settings: ``compare``'s, without agents. The test's seeds follow the search's
    """

    def __init__(self, agent: str, settings: dict[str, Any], n_test_seeds: Any) -> None:
        parsed = Agent.parse(agent, settings.get("config", "defaults"))
        choice("The agent of a search", parsed.algorithm, ("ampo", "mdpo"))
        if "mirror_map" in parsed.options or parsed.label != " ".join([parsed.algorithm, *agent.split()[1:]]):
            raise ValueError("The search sets the agent's mirror_map and label: leave them out")
        self.agent, self.settings = agent, settings
        first_fresh = self.search_plan(["entropy"])[0].runs[-1].seed + 1
        self.test_settings = settings | {"first_seed": first_fresh, "seeds": count("test_seeds", n_test_seeds, 2)}
        self.test_plan("entropy")  # a mistake in the test's settings must not wait for the end of the search

    def search_plan(self, specs: list[str]) -> list[Cell]:
        return make_plan(self.settings | {"agents": [f"{self.agent} mirror_map={spec}" for spec in specs], "eval_episodes": 1})

    def test_plan(self, found: str) -> list[Cell]:
        agents = [f"{self.agent} mirror_map={found} label=found", f"{self.agent} mirror_map=entropy label=entropy"]
        return make_plan(self.test_settings | {"agents": agents})

    def scorer(self, store: RunStore, carry_out: Callable[[list[Cell]], object]) -> Callable[[list[str]], list[float]]:
        """For ``search_maps``. ``carry_out`` puts a plan's results in the store."""

        def score(specs: list[str]) -> list[float]:
            plan = self.search_plan(specs)
            carry_out(plan)
            scores = [float(areas(cell, store).mean()) for cell in plan]
            if np.isnan(scores).all():
                cause = store.failure(plan[0].runs[0]) or "a run failed, or no episode ended within timesteps"
                raise ValueError(f"No map of a generation has a score: {cause}")
            return scores

        return score


def areas(cell: Cell, store: RunStore) -> np.ndarray:
    """For each seed; NaN where the run failed."""
    return np.array(
        [measure(result, None)["area_under_curve"] if (result := store.read(run)) else math.nan for run in cell.runs]
    )


def verdict(found: ArrayLike, rival: ArrayLike) -> str:
    """Whether the first scores are higher than the second, seed for seed, by the 95% interval of their differences."""
    leads = np.subtract(found, rival)
    if np.isnan(leads).any():
        return "unknown, since a run has no score"
    low, high = interval(leads)
    outcome = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return f"{outcome} ({leads.mean():+.3g}, 95% interval {low:+.3g} to {high:+.3g})"


def save_found_map(scores: dict[str, float], store: RunStore) -> str:
    """Write the best map, its picture and the list of candidates, and give its string."""
    found = next(iter(scores))
    write_text(store.folder / "mirror_map.yml", f"mirror_map: {found}\n")
    plot_maps([found, "entropy", "l2"], store.folder / "mirror_map.png")
    rows = [[spec, f"{score:.4g}"] for spec, score in scores.items()]
    write_text(store.folder / "candidates.md", markdown_table(["Map", "Area under curve, on the search's seeds"], rows))
    return found


def write_verdict(plan: list[Cell], store: RunStore) -> str:
    """Write ``compare``'s report of a test plan, with the verdict on top, and give the summary."""
    found, entropy = plan
    summary = (
        f"Found `{found.runs[0].options['mirror_map']}`. Its area under the curve against entropy's, on the fresh seeds "
        f"{found.runs[0].seed} to {found.runs[-1].seed}: {verdict(areas(found, store), areas(entropy, store))}.\n\n"
    ) + write_report(plan, store)
    write_text(store.folder / "summary.md", summary)
    return summary

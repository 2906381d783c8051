"""The real agents on MDPs whose true gap is known. Each function draws on a figure and returns a table."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch as th
from matplotlib.figure import Figure

from benchmarks.scripts.theory.exact_runs import first_below
from sb3_ampo import AMPO, NPGLogLinear, exact
from sb3_ampo.experiments.report import markdown_table
from sb3_ampo.features import JointFeatures

SEEDS = range(5)
GAMMA, ROLLOUT, N_UPDATES, STEP_SIZE = 0.8, 256, 40, "geometric:1,1.1"


class TableFeatures(JointFeatures):
    def __init__(self, table: np.ndarray) -> None:
        super().__init__(table.shape[-1])
        self.register_buffer("table", th.as_tensor(table, dtype=th.float32))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.table[observations]


def true_gaps(model: AMPO | NPGLogLinear, mdp: exact.TabularMDP) -> Iterator[float]:
    """Before the first update, and after each."""
    while True:
        yield mdp.gap(model.action_probabilities(np.arange(mdp.n_states)))
        model.learn(ROLLOUT, reset_num_timesteps=False)


def _npg_costs(n_states: int, seed: int, share: float) -> tuple[float, float]:
    """Exact iterations, and samples, until the gap is a share of the first."""
    mdp, features = exact.random_linear_mdp(n_states, 4, 8, GAMMA, seed)
    gaps = exact.npg(mdp, features, STEP_SIZE, N_UPDATES).gaps
    options = {
        "step_size": STEP_SIZE,
        "gamma": GAMMA,
        "n_steps": ROLLOUT,
        "seed": seed,
        "oracle": "lstd",
    } | NPGLogLinear.LITERAL
    model = NPGLogLinear("LinearPolicy", mdp.to_env(), features=TableFeatures(features), **options)
    updates = next((n for n, gap in enumerate(islice(true_gaps(model, mdp), 100)) if gap < share * gaps[0]), np.inf)
    return first_below(gaps, share * gaps[0]), updates * ROLLOUT


def states(figure: Figure) -> str:
    sizes = (10, 40, 160, 640)
    costs = np.array([[_npg_costs(size, seed, share=0.1) for seed in SEEDS] for size in sizes])
    medians = np.median(costs, 1)
    for index, (panel, name) in enumerate(zip(figure.subplots(1, 2), ("exact iterations", "samples"), strict=True)):
        panel.semilogx(sizes, costs[..., index], "C0.", alpha=0.4)
        panel.semilogx(sizes, medians[:, index], "C0-")
        panel.set(xlabel="states (d = 8)", ylabel=name, ylim=0, title="To a tenth of the first gap")
    rows = [[f"{value:,.0f}" for value in (size, *row)] for size, row in zip(sizes, medians, strict=True)]
    return markdown_table(["States", "Iterations, median", "Samples, median"], rows)


def width(figure: Figure) -> str:
    mdp, panel, rows = exact.random_mdp(20, 4, GAMMA, seed=0), figure.subplots(), []
    options = {
        "step_size": STEP_SIZE,
        "gamma": GAMMA,
        "n_steps": ROLLOUT,
        "gae_lambda": 0.5,
        "learning_rate": 0.5,
    } | AMPO.LITERAL
    for n_units in (2, 16, 128):
        layers = {"net_arch": {"pi": [n_units], "vf": []}, "activation_fn": th.nn.ReLU, "optimizer_class": th.optim.SGD}
        models = [AMPO("MlpPolicy", mdp.to_env(), n_epochs=20, policy_kwargs=layers, seed=seed, **options) for seed in SEEDS]
        gaps = np.array([list(islice(true_gaps(model, mdp), N_UPDATES + 1)) for model in models])
        samples, medians = ROLLOUT * np.arange(N_UPDATES + 1), np.median(gaps, 0)
        panel.semilogy(samples, medians, label=f"width {n_units}")
        panel.fill_between(samples, gaps.min(0), gaps.max(0), alpha=0.15)
        rows.append([str(n_units), *(f"{gap:.3f}" for gap in medians[:: N_UPDATES // 2])])
    panel.set(xlabel="samples", ylabel="true gap", title="One ReLU layer, SGD, geometric steps")
    panel.legend()
    return markdown_table(["Width", *(f"Median gap at {n:,} samples" for n in samples[:: N_UPDATES // 2])], rows)

"""Random MDPs that meet the theorems' premises: rewards in [0, 1], and a uniform start."""

import numpy as np

from sb3_ampo.exact.checks import check_size
from sb3_ampo.exact.mdp import TabularMDP
from sb3_ampo.parsing import integer

# Dirichlet draws this spiky give actions that matter; flat ones would make every policy nearly optimal.
_CONCENTRATION = 0.1


def random_mdp(n_states: int, n_actions: int, gamma: float = 0.9, seed: int | None = None) -> TabularMDP:
    shape, rng = _shape(n_states, n_actions), np.random.default_rng(seed)
    return TabularMDP(_dirichlet(rng, shape, shape[0]), rng.random(shape), gamma, np.full(shape[0], 1 / shape[0]))


def random_linear_mdp(
    n_states: int, n_actions: int, n_features: int, gamma: float = 0.9, seed: int | None = None
) -> tuple[TabularMDP, np.ndarray]:
    """An MDP whose transitions and rewards are both linear in the features (S, A, d) that come with it."""
    shape, rng = _shape(n_states, n_actions), np.random.default_rng(seed)
    n_features = integer("n_features", n_features)
    check_size("features", (*shape, n_features))
    features = _dirichlet(rng, shape, n_features)
    transitions = features @ _dirichlet(rng, (n_features,), shape[0])
    return TabularMDP(transitions, features @ rng.random(n_features), gamma, np.full(shape[0], 1 / shape[0])), features


def _shape(n_states: int, n_actions: int) -> tuple[int, int]:
    shape = integer("n_states", n_states), integer("n_actions", n_actions)
    check_size("transitions", (*shape, shape[0]))
    return shape


def _dirichlet(rng: np.random.Generator, shape: tuple[int, ...], n_outcomes: int) -> np.ndarray:
    return rng.dirichlet(np.full(n_outcomes, _CONCENTRATION), shape)

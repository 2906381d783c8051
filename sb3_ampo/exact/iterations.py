"""AMPO and log-linear NPG with exact Q-values, on the agents' own mirror maps, target and schedules."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch as th
from numpy.typing import ArrayLike

from sb3_ampo.descent import score_target, step_for_divergence
from sb3_ampo.exact.checks import as_array, as_distribution, check_size
from sb3_ampo.exact.mdp import TabularMDP
from sb3_ampo.mirror_maps import MirrorMap, make_mirror_map
from sb3_ampo.parsing import integer, number
from sb3_ampo.schedules import Divergence, ScheduleLike, make_schedule


@dataclass
class Trace:
    """A run of T iterations from the uniform policy."""

    mdp: TabularMDP  # its start is the run's μ
    mirror_map: MirrorMap
    features: np.ndarray | None
    rho: np.ndarray
    ent_coef: float
    error: float  # the injected error: AMPO's ε, or NPG's ε_stat
    policies: np.ndarray  # (T + 1, S, A)
    values: np.ndarray  # V^t(μ) for t = 0..T
    step_sizes: np.ndarray  # (T,)

    @property
    def gaps(self) -> np.ndarray:
        """V*(μ) − V^t(μ) for t = 0..T."""
        return self.mdp.optimal_value - self.values

    @property
    def policy(self) -> np.ndarray:
        """The last policy, (S, A)."""
        return self.policies[-1]


def ampo(
    mdp: TabularMDP,
    mirror_map: str | MirrorMap = "entropy",
    step_size: ScheduleLike = 1.0,
    n_iterations: int = 100,
    *,
    mu: ArrayLike | None = None,
    rho: ArrayLike | None = None,
    ent_coef: float = 0.0,
    error: float = 0.0,
    seed: int | None = None,
) -> Trace:
    """AMPO on a table of scores, which is policy mirror descent.

    :param mu: the start distribution (S,) of the values and gaps; the MDP's own by default
    :param rho: the distribution (S, A) from which v_t = d_ρ^t starts; uniform by default
    :param error: Gaussian noise is added to each regression, with exactly this mean square under v_t
    """
    return _iterate(mdp, make_mirror_map(mirror_map), None, step_size, n_iterations, mu, rho, ent_coef, error, seed)


def npg(
    mdp: TabularMDP,
    features: ArrayLike | None = None,
    step_size: ScheduleLike = 1.0,
    n_iterations: int = 100,
    *,
    mu: ArrayLike | None = None,
    rho: ArrayLike | None = None,
    ent_coef: float = 0.0,
    error: float = 0.0,
    seed: int | None = None,
) -> Trace:
    """NPG with π ∝ exp(θᵀx), whose w is the least-squares fit to Q^t under d_ρ^t. See ``ampo`` for the rest.

    :param features: x, shape (S, A, d); None is one-hot
    :param error: Gaussian noise is added to each w, with exactly this excess error under d_ρ^t
    """
    table = (
        None if features is None else as_array("features", features, (*mdp.rewards.shape, *(np.shape(features)[2:3] or [1])))
    )
    return _iterate(mdp, make_mirror_map("entropy"), table, step_size, n_iterations, mu, rho, ent_coef, error, seed)


def best_weights(features: np.ndarray, q_values: np.ndarray, distribution: np.ndarray) -> np.ndarray:
    """The w of least norm that minimises E (Q − wᵀx)² under a distribution (S, A)."""
    roots = np.sqrt(distribution).reshape(-1, 1)
    return np.linalg.lstsq(roots * features.reshape(len(roots), -1), roots[:, 0] * q_values.ravel())[0]


def _iterate(
    mdp: TabularMDP,
    mirror_map: MirrorMap,
    features: np.ndarray | None,
    step_size: ScheduleLike,
    n_iterations: int,
    mu: ArrayLike | None,
    rho: ArrayLike | None,
    ent_coef: float,
    error: float,
    seed: int | None,
) -> Trace:
    """θ + ηw is a step of η·wᵀx on the scores θᵀx, so NPG is the entropy map's step on the fitted Q."""
    shape, n_iterations = mdp.rewards.shape, integer("n_iterations", n_iterations, 0)
    check_size("The policies of n_iterations steps", (n_iterations + 1, *shape))
    trace = Trace(
        mdp if mu is None else mdp.with_start(as_distribution("mu", mu, shape[:1])),
        mirror_map,
        features,
        np.full(shape, 1 / mdp.rewards.size) if rho is None else as_distribution("rho", rho, shape, axis=None),
        number("ent_coef", ent_coef),
        number("error", error),
        policies=np.empty((n_iterations + 1, *shape)),
        values=np.empty(n_iterations + 1),
        step_sizes=np.empty(n_iterations),
    )
    schedule, estimate = make_schedule(step_size), _estimator(trace, np.random.default_rng(seed))
    scores = th.zeros(shape, dtype=th.float64)
    for t in range(n_iterations + 1):
        probabilities, dual = mirror_map.project_with_dual(scores)
        policy = trace.policies[t] = probabilities.numpy()
        q_values = mdp.q_values(policy)
        trace.values[t] = trace.mdp.start @ (policy * q_values).sum(1)
        if t < n_iterations:
            fitted, step = th.from_numpy(estimate(policy, q_values)), schedule(1 - t / n_iterations, t)
            if isinstance(schedule, Divergence):
                step = step_for_divergence(
                    mirror_map, probabilities, fitted, th.from_numpy(trace.mdp.visitation(policy)), step
                )
            scores, trace.step_sizes[t] = score_target(dual, fitted, step, trace.ent_coef), step
    return trace


def _estimator(trace: Trace, rng: np.random.Generator) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From a policy and its Q to what the regression or the oracle makes of Q."""
    features = trace.features

    def estimate(policy: np.ndarray, q_values: np.ndarray) -> np.ndarray:
        if features is None and trace.error == 0:
            return q_values
        distribution = trace.mdp.state_action_visitation(policy, trace.rho)
        fitted = q_values if features is None else features @ best_weights(features, q_values, distribution)
        if trace.error == 0:
            return fitted
        noise = rng.standard_normal(q_values.shape) if features is None else features @ rng.standard_normal(features.shape[2])
        return fitted + noise * np.sqrt(trace.error / (distribution * noise**2).sum())

    return estimate

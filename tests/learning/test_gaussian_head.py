"""The Gaussian head's formulas, against numerical integration and torch's distributions."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO
from sb3_ampo.learning.heads import QEstimate, policy_at
from tests.support.envs import Cue, build
from tests.support.runs import settings_of

MU, SIGMA = th.tensor([0.4, -1.0], dtype=th.float64), th.tensor([0.5, 0.2], dtype=th.float64)


@pytest.fixture(scope="module")
def model():
    return build(AMPO, Cue(action_space=spaces.Box(-50, 50, (2,))), **AMPO.LITERAL)


def head(model, mu=MU, sigma=SIGMA, n_rows=1):
    return policy_at(model.policy, th.stack([mu, sigma.log()], -1).expand(n_rows, 2, 2))


def parabola(peak, steepness):
    """The slope and the curvature in ε of Q = −steepness·(a − peak)²/2."""
    return th.stack([SIGMA * steepness * (peak - MU), -steepness * SIGMA**2], -1)[None]


def normal(scores):
    return th.distributions.Normal(scores[..., 0], scores[..., 1].exp())


@pytest.mark.parametrize("step_size", [0.1, 5.0])
@pytest.mark.parametrize("ent_coef", [0.0, 0.2])
def test_the_step_is_the_product_of_the_gaussian_and_exp_of_a_quadratic_q(model, step_size, ent_coef):
    old, peak, steepness = head(model), th.tensor([1.5, -0.5]), th.tensor([2.0, 0.7])
    actions = th.linspace(-10, 10, 20_001, dtype=th.float64)[:, None]
    log_product = normal(old.scores).log_prob(actions) - step_size * steepness * (actions - peak) ** 2 / 2
    density = (log_product / (1 + step_size * ent_coef)).softmax(0)
    mean = (density * actions).sum(0)
    targets, _ = old.target(QEstimate(parabola(peak, steepness), 0.0, 1.0), step_size, settings_of(model, ent_coef=ent_coef))
    th.testing.assert_close(normal(targets[0]).mean, mean)
    th.testing.assert_close(normal(targets[0]).variance, (density * (actions - mean) ** 2).sum(0))


def test_a_convex_q_widens_the_policy_and_keeps_it_finite(model):
    targets, _ = head(model).target(QEstimate(parabola(0.0, -th.ones(2)), 0.0, 1.0), 1e6, settings_of(model))
    assert targets.isfinite().all() and (normal(targets).stddev > SIGMA).all()


def test_log_probabilities_and_the_movement_are_torchs(model):
    old, new = head(model), head(model, MU + th.tensor([0.3, -0.1]), SIGMA * th.tensor([0.6, 1.4])).scores
    choices, divergence = th.tensor([[0.1, 0.2]]), th.distributions.kl_divergence(normal(new), normal(old.scores)).sum()
    th.testing.assert_close(old.log_prob(choices), normal(old.scores).log_prob(choices).sum(1))
    th.testing.assert_close(old.surrogate(new, old.scores, None)[0], divergence)
    movement = old.movement(new)
    assert (movement["divergence"], movement["entropy"]) == pytest.approx(
        (divergence.item(), normal(new).entropy().sum().item())
    )


@pytest.mark.parametrize("divergence", [1e-5, 1e-3])
@pytest.mark.parametrize("peak", [MU, th.tensor([1.5, -0.5])], ids=["curvature alone", "with a slope"])
def test_the_solved_step_moves_the_policy_by_the_divergence(model, divergence, peak):
    old, q_values = head(model), parabola(peak, th.tensor([2.0, 0.7]))
    targets, _ = old.target(QEstimate(q_values, 0.0, 1.0), old.step_for(q_values, divergence), settings_of(model))
    moved = th.distributions.kl_divergence(normal(targets), normal(old.scores)).sum().item()
    assert moved == pytest.approx(divergence, rel=4 * divergence**0.5)


def test_sampled_errors_give_their_slope_and_curvature_on_average(model):
    old = head(model, n_rows=100_000)
    noise = th.randn(100_000, 2, generator=th.Generator().manual_seed(0), dtype=th.float64)
    errors = 0.5 * noise[:, 0] - 0.3 * noise[:, 1] ** 2
    found = old.sampled_q(MU + SIGMA * noise, errors, th.ones(100_000)).mean(0)
    np.testing.assert_allclose(found, [[0.5, 0], [0, -0.6]], atol=0.03)


def test_each_entry_is_widened_to_the_floor_on_its_own(model):
    s, still = settings_of(model, score_decay=None, entropy_floor=0.25, max_decay=0.75), QEstimate(th.zeros(1, 2, 2), 0.0, 1.0)
    np.testing.assert_allclose(normal(head(model).target(still, 1.0, s)[0][0]).stddev, [0.5, 0.25], rtol=1e-6)
    np.testing.assert_allclose(normal(head(model, sigma=SIGMA / 4).target(still, 1.0, s)[0][0]).stddev, [0.25, 0.1], rtol=1e-6)

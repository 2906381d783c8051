"""AMPO's update against the exact mirror-descent step, and what each option adds to it."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import special

from sb3_ampo import AMPO, MDPO, exact
from sb3_ampo.ampo.joint_critic import GaussianCritic
from tests.support.envs import Cue, MaskedBandit, build, build_incurious, plain
from tests.support.exact_critics import bandit, make_critic_exact, with_exact_critic
from tests.support.maps import BUILT_IN, ShiftedExp, Softplus
from tests.support.runs import prefers_the_answers


@pytest.mark.parametrize("spec", [*BUILT_IN, ShiftedExp()])
@pytest.mark.parametrize("ent_coef", [0.0, 0.3])
def test_the_literal_update_is_the_mirror_descent_step(spec, ent_coef, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.6, seed=0)
    options = {"mirror_map": spec, "step_size": 1.5, "ent_coef": ent_coef}
    model = with_exact_critic(AMPO, mdp, monkeypatch, learning_rate=0.5, action_weighting="uniform", **options)
    for expected in exact.ampo(mdp, n_iterations=2, **options).policies[1:]:
        np.testing.assert_allclose(model.learn(64).action_probabilities(np.arange(3)), expected, atol=1e-3)


@pytest.mark.parametrize("doubly_robust", [True, False])
def test_a_doubly_robust_step_survives_a_wrong_critic(doubly_robust, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.3, seed=0)
    options = {
        "action_weighting": "uniform",
        "step_size": 1.0,
        "gae_lambda": 1.0,
        "replay_ratio": 1,
        "n_steps": 8000,
        "batch_size": 8000,
    }
    model = with_exact_critic(
        AMPO, mdp, monkeypatch, np.eye(3), episode_steps=100, learning_rate=0.5, doubly_robust=doubly_robust, **options
    )
    model.n_epochs = 40
    # The second step starts from a policy that is not uniform, so its importance weights differ by action.
    for expected in exact.ampo(mdp, "entropy", 1.0, 2).policies[1:]:
        error = np.abs(model.learn(1).action_probabilities(np.arange(3)) - expected).max()
        assert error < 0.04 if doubly_robust else error > 0.15  # sampling noise is up to 0.015


@pytest.mark.parametrize(("sampling", "half_lives", "share"), [(1, 9, 0.5), (1, 2.5, 0.25), (1, 2, 0), (8, 9, 1), (0, 9, 0)])
def test_an_old_run_takes_the_sampled_error_as_far_as_the_advantages_stand_out(sampling, half_lives, share, monkeypatch):
    # With no rewards, the advantages are all error. With three actions, the samples have twice their variance.
    error = np.array([1.0, 0.0, -1.0])
    options = {"action_weighting": "uniform", "step_size": 1.0, "replay_ratio": 1, "n_steps": 4000, "batch_size": 4000}
    model = with_exact_critic(AMPO, bandit([0.0] * 3), monkeypatch, error, learning_rate=0.5, n_epochs=40, **options)
    model.settings = model.settings | {
        "sampling": [0, sampling, 2],
        "sampled_decay": 0.1,
        "entropy_floor": 0,
        "half_life": 1000,
    }
    model.score_decay = None
    model.steps.steps_learned.fill_(1000 * half_lives)
    np.testing.assert_allclose(model.learn(1).action_probabilities(0), special.softmax((1 - share) * error), atol=0.02)
    assert model.logger.name_to_value["train/score_decay"] == pytest.approx(0.1 * share, abs=0.003)


@pytest.mark.parametrize(("agent", "spec"), [(AMPO, "entropy"), (AMPO, "l2"), (MDPO, "entropy")])
def test_doubly_robust_targets_learn_under_masks(agent, spec):
    model = build(
        agent, MaskedBandit((5, 3)), mirror_map=spec, gamma=0.5, doubly_robust=True, **plain(agent, entropy_floor=0)
    ).learn(1024)
    mask = np.isin(np.arange(8), [0, 3, 5, 7])
    assert model.action_probabilities(np.zeros(1), mask)[[3, 7]].min() > 0.6


def test_advantages_are_clipped_at_a_multiple_of_their_spread(monkeypatch):
    advantages = np.array([1.0, 0.4, 0.0, 0.0, 0.0]) - 0.28
    options = {"learning_rate": 0.8, "step_size": 2.0, "action_weighting": "uniform", "advantage_clip": 1.0}
    model = with_exact_critic(AMPO, bandit([1.0, 0.4, 0.0, 0.0, 0.0]), monkeypatch, baseline=True, **options)
    spread = np.sqrt(np.mean(advantages**2))
    assert advantages[1] < spread < advantages[0]
    np.testing.assert_allclose(
        model.learn(64).action_probabilities(0), special.softmax(2 * advantages.clip(max=spread)), atol=1e-3
    )


def test_a_fixed_decay_shrinks_the_old_scores(monkeypatch):
    rewards = np.array([1.0, 0.5, 0.0])
    options = {"learning_rate": 0.5, "step_size": 1.5, "action_weighting": "uniform", "score_decay": 0.25}
    model = with_exact_critic(AMPO, bandit(rewards), monkeypatch, **options).learn(192)
    np.testing.assert_allclose(model.action_probabilities(0), special.softmax(1.5 * (1 + 0.75 + 0.75**2) * rewards), atol=1e-3)


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("spec", [*BUILT_IN, "hyperbolic:100", Softplus()])
def test_every_map_learns_with_the_default_step(agent, spec):
    env = Cue()
    model = build_incurious(agent, env, mirror_map=spec).learn(512)
    assert prefers_the_answers(model, env)


@pytest.mark.parametrize("weighting", ["taken", "Policy", "uniform", "mixture: 0.3"])
def test_every_regression_distribution_learns(weighting):
    env = Cue()
    model = build_incurious(AMPO, env, action_weighting=weighting, state_weighting="discounted").learn(512)
    assert prefers_the_answers(model, env)


def test_the_literal_options_switch_the_safeguards_off(monkeypatch):
    for name in ("solve_decay", "bound_gaps"):
        monkeypatch.delattr(f"sb3_ampo.learning.heads.table.{name}")
    model = build(AMPO, Cue(), **AMPO.LITERAL).learn(128)
    assert model.replay.size() == 0 and not model.averaging.lead.any()


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_one_default_update_under_an_exact_critic(agent, monkeypatch):
    """Its target is π·exp(ηA) at the wanted divergence, and the default fit moves the policy that way."""
    mdp, uniform, seen, fit = exact.random_mdp(4, 3, gamma=0.6, seed=0), np.full((4, 3), 1 / 3), {}, agent._fit_scores
    advantages = mdp.q_values(uniform) - mdp.values(uniform)[:, None]

    def recording_fit(self, fitter, score, inputs, batch, targets, weights):
        seen.update(states=batch.observations.ravel(), targets=targets[:, 0].double())
        return fit(self, fitter, score, inputs, batch, targets, weights)

    make_critic_exact(mdp, monkeypatch)
    monkeypatch.setattr(agent, "_fit_scores", recording_fit)
    model = agent("MlpPolicy", mdp.to_env(10), gamma=mdp.gamma, curiosity=0, seed=0).learn(1)
    wanted, at_rows = model.logger.name_to_value["train/divergence_wanted"], advantages[seen["states"]]
    step_size = math.sqrt(2 * wanted / at_rows.var(1).mean())  # KL ≈ η²·Var(A)/2
    target = seen["targets"].softmax(-1).numpy()
    np.testing.assert_allclose(target, special.softmax(step_size * at_rows, 1), atol=1e-4)
    assert special.rel_entr(target, 1 / 3).sum(1).mean() == pytest.approx(wanted, rel=0.2)
    learned = model.action_probabilities(np.arange(4)).astype(float)
    learned /= learned.sum(1, keepdims=True)
    assert np.corrcoef((learned - uniform).ravel(), advantages.ravel())[0, 1] > 0.7
    assert (mdp.values(learned) > mdp.values(uniform)).all()


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_gaussian_update_under_an_exact_critic(agent, monkeypatch):
    """Q = −(a − 1)²/2, so the precision grows by η, and the mean moves toward 1 by that share of it."""
    monkeypatch.setattr("sb3_ampo.ampo.ampo.fit_critic", lambda *_: 0.0)
    monkeypatch.setattr(GaussianCritic, "normalised_q", lambda self, _, actions: -((actions[:, 0] / 2 - 1) ** 2) / 2)
    sgd = {"net_arch": {"pi": [], "vf": [4]}, "optimizer_class": th.optim.SGD}
    fit = {"n_steps": 1024, "batch_size": 1024, "n_epochs": 80, "learning_rate": 0.05, "policy_kwargs": sgd}
    options = AMPO.LITERAL | fit | {"step_size": 0.1, "settings": AMPO.LITERAL["settings"] | {"score_rate": 1}}
    model = build(agent, Cue(spaces.Discrete(1), spaces.Box(-50, 50, (1,))), **options)
    first = model.policy.get_distribution(th.zeros(1)).distribution.stddev.item() ** -2
    after = model.learn(1).policy.get_distribution(th.zeros(1)).distribution
    assert after.mean.item() == pytest.approx(0.1 / (first + 0.1), rel=0.05)
    assert after.stddev.item() ** -2 - first == pytest.approx(0.1, rel=0.2)

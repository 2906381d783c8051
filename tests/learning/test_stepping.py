"""How far an update moves the policy."""

import numpy as np
import pytest

from benchmarks.envs import RecallCue
from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.learning.stepping import Step, StepControl
from tests.support.envs import Cue, Scripted, build, every_agent, plain
from tests.support.exact_critics import bandit, with_exact_critic
from tests.support.runs import STATES, logged, weights


@pytest.mark.parametrize(
    ("step", "moved", "expected"),
    [
        (Step(1, 0.02), 0.32, 0.75),
        (Step(1, 0.02), 0.02 / 16, 3),
        (Step(1, 0.02), 1e-9, 4),
        (Step(1, 0.02, capped=True), 1e-9, 1.5),
        (Step(1), 0.32, 1.5),
    ],
)
def test_the_correction_follows_the_divergence_that_was_really_moved(step, moved, expected):
    control = StepControl()
    control.correction.fill_(1.5)
    control.correct(step, moved)
    assert control.correction.item() == pytest.approx(expected)


def test_steps_are_restrained_by_the_recent_peak_of_the_advantages():
    control = StepControl()
    sizes = [8, 4, 0, 2, 3, 1e9, 3, 3, 3, 3, 3]
    shares = [control.restraint(size, kept=0.75) for size in sizes]
    assert shares[:5] == pytest.approx([1, 4 / 6, 1, 2 / 4.5, 3 / 3.375])
    assert shares[5:] == pytest.approx([1, 1 / 4, 1 / 3, 4 / 9, 16 / 27, 64 / 81])  # an outlier is soon forgotten
    control.forget(0.5)
    assert control.restraint(1, kept=1) == pytest.approx(2 * 64 / 81 / 3)


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_capped_step_shrinks_with_the_advantages(agent, normalize, monkeypatch):
    def change_of_gap(peak):
        options = {"step_size": "divergence:1e6", "normalize_advantage": normalize, "baseline": True}
        model = with_exact_critic(agent, bandit([1.0, 0.0]), monkeypatch, **options)
        model.settings = model.settings | {"reach": 0.01}
        model.steps.peak_advantage.fill_(peak)
        return np.diff(np.log(model.learn(64).action_probabilities(np.zeros(1, int)).ravel())).item()

    assert change_of_gap(1e3) == pytest.approx(change_of_gap(0) / 4, rel=0.02)


def test_the_correction_makes_up_for_a_fit_that_falls_short(monkeypatch, tmp_path):
    """One step of SGD covers half of the way to the target, and so a quarter of the divergence."""
    options = {"learning_rate": 0.25, "step_size": "divergence:1e-5", "action_weighting": "uniform", "baseline": True}
    model = with_exact_critic(AMPO, bandit([1.0, 0.0]), monkeypatch, **options)
    model.n_epochs, model.policy.optimizer.param_groups[0]["momentum"] = 1, 0
    moved = logged(model, tmp_path, 64 * 10)["train/divergence"]
    assert (moved[0], moved[-1]) == (pytest.approx(0.25e-5, rel=0.05), pytest.approx(1e-5, rel=0.05))
    assert model.steps.correction.item() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(("delay", "cap"), [(0, 1.0), (3, 0.5), (15, 0.25)])
def test_states_without_a_choice_tighten_the_cap_on_a_step(delay, cap, tmp_path):
    model = build(
        AMPO, RecallCue(delay), step_size="divergence:1e6", gamma=0.0, replay_size=0, **plain(AMPO, reach=1, half_life=1)
    )
    assert logged(model, tmp_path, 64 * 4)["train/step_size"][-1] == pytest.approx(cap * model.policy.score_unit)


@every_agent
def test_a_linear_schedule_ends_at_zero_and_a_zero_step_changes_nothing(agent, tmp_path):
    model = build(agent, "CartPole-v1", step_size="lin_0.5", n_steps=200)
    assert logged(model, tmp_path, 500)["train/step_size"] == pytest.approx([0.3, 0.1, 0.0])
    before = model.action_probabilities(STATES)
    np.testing.assert_array_equal(model.learn(150).action_probabilities(STATES), before)


@every_agent
def test_a_geometric_step_goes_on_across_learn_calls_and_never_overflows(agent, tmp_path):
    model = build(agent, Cue(), step_size="geometric:1,1e3").learn(128)
    steps = logged(model, tmp_path, 64 * 12)["train/step_size"]
    assert steps[:2] == pytest.approx([1e6, 1e9]) and steps[-1] == 1e20
    assert weights(model).isfinite().all()


@pytest.mark.parametrize(("agent", "options"), [(AMPO, {}), (AMPO, {"mirror_map": "l2"}), (MDPO, {}), (NPGLogLinear, {})])
def test_a_divergence_step_moves_about_that_far(agent, options, tmp_path):
    model = build(agent, "CartPole-v1", step_size="divergence:0.005", n_steps=256, **plain(agent) | options)
    assert 0.002 < np.median(logged(model, tmp_path, 3072)["train/divergence"]) < 0.0125


@every_agent
def test_the_logged_movement_is_the_real_one(agent, tmp_path):
    model = build(agent, Scripted([0.0], terminates=True), **plain(agent))
    model.env.envs[0].env.step = lambda action: (np.zeros(1, np.float32), float(action), True, False, {})
    log, p = logged(model, tmp_path, 64), model.action_probabilities(np.zeros(1))
    assert p[1] > 0.502
    assert log["train/divergence"] == pytest.approx([p @ np.log(2 * p)], abs=1e-6)
    assert log["train/entropy"] == pytest.approx([-p @ np.log(p)], abs=1e-6)
    assert log["train/support_size"] == pytest.approx([2])

"""The second critic."""

from copy import deepcopy

import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.evaluation import evaluate
from sb3_ampo.learning.heads import policy_at
from sb3_ampo.learning.memory import in_sequence
from sb3_ampo.learning.randomness import make_generator
from tests.support.envs import Cue, build_incurious
from tests.support.runs import settings_of, weights
from tests.support.tasks import PointMass

PESSIMIST = {"settings": {"pessimism": 1}, "replay_ratio": 8, "n_epochs": 2}


def q_of(model, critic, features, steps):
    return critic.q_taken(features, policy_at(model.policy, model.policy.scores_from(features)), steps.choices)


@pytest.mark.parametrize(("shift", "pessimism", "fall"), [(-2, 1, 2), (-2, 0.25, 0.5), (-2, 0, 0), (2, 1, 0), (0, 1, 0)])
def test_values_go_down_toward_a_lower_twin_and_never_up(shift, pessimism, fall):
    model = build_incurious(AMPO, PointMass(), replay_ratio=4).learn(128)
    twin, steps = deepcopy(model.policy.critic), model.replay.everything()
    twin.offset += shift
    arguments = model.policy, steps, th.full((128,), 1 / 128), settings_of(model, pessimism=pessimism, gamma=0.5)
    alone, paired = (evaluate(*arguments, make_generator(0), second) for second in (None, twin))
    expected = alone.one_step_returns - 0.5 * fall * ~steps.terminated
    th.testing.assert_close(paired.one_step_returns, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("pay", "given", "fall"),
    [
        pytest.param(lambda place, force: place, {}, 0.4, id="dense"),
        pytest.param(lambda place, force: -place.abs() - 1, {}, 0.4, id="dense costs"),
        pytest.param(lambda place, force: (force > 0).float(), {}, 0.4, id="frequent gains"),
        pytest.param(lambda place, force: 0 * place, {}, 0, id="nothing"),
        pytest.param(lambda place, force: 0 * place - 1, {}, 0, id="a cost of time"),
        pytest.param(lambda place, force: -force.square(), {}, 0, id="a cost of force"),
        pytest.param(lambda place, force: 0 * place, {"pessimism": 0.4}, 0.4, id="given"),
    ],
)
def test_the_default_pessimism_stands_back_while_rewards_are_scarce(pay, given, fall):
    model = build_incurious(AMPO, PointMass(), replay_ratio=4, settings=given).learn(256)
    steps, s = model.replay.everything(), settings_of(model, pessimism=0.4, gamma=0.5)
    steps.rewards[:] = pay(steps.observations[:, 0], steps.choices[:, 0].clamp(-1, 1))
    alone = model._evaluate(steps, s, make_generator(0))
    model.twin.catch_up(model.policy)
    model.twin.critic.offset -= 2
    paired = model._evaluate(steps, s, make_generator(0))
    assert (alone.one_step_returns - paired.one_step_returns).mean().item() == pytest.approx(fall, abs=0.02)


def growth_of_the_gap(seed):
    """How many times as far apart the critics are away from the data as on it."""
    options = PESSIMIST | {"replay_ratio": 64, "n_epochs": 64, "seed": seed}  # equally long fits
    model = build_incurious(AMPO, Cue(action_space=spaces.Box(-1, 1, (1,))), **options).learn(512)
    steps = model.replay.everything()
    features = model.policy.critic_features(steps.observations)

    def gap(features):
        first, second = (q_of(model, critic, features, steps) for critic in (model.policy.critic, model.twin.critic))
        return (first - second).abs().mean()

    elsewhere = 3 * th.randn(features.shape, generator=th.Generator().manual_seed(0))
    return gap(elsewhere) / gap(features)


def test_the_critics_agree_on_the_data_and_differ_away_from_it():
    assert sum(map(growth_of_the_gap, range(4))) / 4 > 3


def test_the_twin_is_fitted_on_the_features_that_the_critics_fit_has_left(monkeypatch):
    model, seen = build_incurious(AMPO, "Pendulum-v1", policy="MlpLstmPolicy", **PESSIMIST), []
    monkeypatch.setattr("sb3_ampo.ampo.twin.regress", lambda _, inputs, *__: seen.append(inputs))
    policy, before = model.policy, deepcopy(model.policy.lstm)
    observations = in_sequence(model.learn(64).rollout_buffer.rollout()).observations
    th.testing.assert_close(seen, [policy.over_all(policy.critic_features, observations)])
    policy.lstm = before
    assert not th.allclose(seen[0], policy.over_all(policy.critic_features, observations), atol=1e-3)


def test_the_twins_values_stay_when_the_inputs_statistics_move(monkeypatch):
    settings = {"pessimism": 1, "runaway": 1e18}  # or far states lie in the encoder's tails, which are not linear
    model = build_incurious(AMPO, "Pendulum-v1", **PESSIMIST | {"settings": settings}).learn(64)
    steps, features = model.replay.everything(), model.policy.critic_features
    before = features(steps.observations)
    expected = q_of(model, model.twin.critic, before, steps)
    monkeypatch.setattr(type(model.twin), "fit", lambda *_: None)
    model.learn(256)
    after = features(steps.observations)
    assert not th.allclose(after, before, atol=0.05)
    th.testing.assert_close(q_of(model, model.twin.critic, after, steps), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("n_epochs", "rows_per_step"), [(1, 2), (4, 4)])
def test_the_twin_fits_the_rows_of_the_scores_unless_they_are_few(n_epochs, rows_per_step, monkeypatch):
    model, seen = build_incurious(AMPO, PointMass(), **PESSIMIST | {"n_epochs": n_epochs}).learn(1024), []
    monkeypatch.setattr("sb3_ampo.ampo.twin.regress", lambda _, inputs, *__: seen.append(len(inputs)))
    model.learn(1)
    assert seen == [rows_per_step * model.n_steps]


def test_by_default_the_twin_of_a_box_sets_to_work_after_a_half_life():
    model = build_incurious(AMPO, PointMass(), settings={"half_life": 128}).learn(128)
    assert model.twin.critic.is_blank
    assert not model.learn(128).twin.critic.is_blank
    assert build_incurious(AMPO, "CartPole-v1", settings={"half_life": 1}).learn(256).twin.critic.is_blank


def test_a_twin_that_joins_late_does_not_pull_the_good_values_down():
    model = build_incurious(AMPO, PointMass(), replay_ratio=16, n_epochs=2).learn(2048)
    model.settings = {"pessimism": 1}
    steps = model.learn(1).replay.everything()
    features = model.policy.critic_features(steps.observations)
    first, second = (q_of(model, critic, features, steps) for critic in (model.policy.critic, model.twin.critic))
    assert 0 < (first - second).std() < 0.3 * first.std()


def test_a_twin_that_is_switched_off_forgets_its_values():
    model = build_incurious(AMPO, PointMass(), **PESSIMIST).learn(64)
    assert not model.twin.critic.is_blank
    model.settings = None
    assert model.learn(64).twin.critic.is_blank


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize(("policy", "env"), [("MlpLstmPolicy", "Pendulum-v1"), ("MlpPolicy", "CartPole-v1")])
def test_the_twin_is_saved(agent, policy, env, tmp_path):
    model = build_incurious(agent, env, policy=policy, **PESSIMIST).learn(128)
    model.save(tmp_path / "model")
    loaded = agent.load(tmp_path / "model")
    assert not loaded.twin.critic.is_blank and loaded.twin.optimizer.state
    th.testing.assert_close(loaded.twin.state_dict(), model.twin.state_dict())


def test_a_failed_update_leaves_the_twin_as_it_was():
    model = build_incurious(AMPO, PointMass(), **PESSIMIST).learn(64)
    before, policy_before = deepcopy(model.twin.state_dict()), weights(model)
    model.learning_rate = 1e19
    with pytest.raises(ValueError, match="undone"):
        model.learn(64)
    th.testing.assert_close([model.twin.state_dict(), weights(model)], [before, policy_before])


@pytest.mark.parametrize("ortho_init", [True, False])
def test_the_twin_follows_the_policys_options_from_other_first_weights(ortho_init):
    options = {"ortho_init": ortho_init, "optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.5}}
    model = build_incurious(AMPO, PointMass(), policy_kwargs=options, **PESSIMIST)
    first, second = (critic.hidden[3].weight.detach() for critic in (model.policy.critic, model.twin.critic))
    assert not th.equal(first, second)
    assert th.allclose(second @ second.T, 2 * th.eye(len(second)), atol=1e-4) == ortho_init
    optimizer = model.learn(64).twin.optimizer
    assert type(optimizer) is th.optim.RMSprop and optimizer.param_groups[0]["alpha"] == 0.5 and optimizer.state

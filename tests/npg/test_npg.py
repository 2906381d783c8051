"""NPGLogLinear's update, options and defaults."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import special
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_ampo import NPGLogLinear, exact
from sb3_ampo.common.options import options_of
from sb3_ampo.features import StateFeatures
from sb3_ampo.npg.oracles import ORACLES
from tests.support.envs import Cue, build
from tests.support.features import Duplicated
from tests.support.runs import STATES, prefers_the_answers, weights
from tests.support.tasks import Alarm, Contexts


def test_the_literal_update_is_the_plain_step_on_q():
    bandit = exact.TabularMDP(np.ones((1, 3, 1)), [[1.0, 0.5, 0.2]], 0.0, [1.0])
    model = build(NPGLogLinear, bandit.to_env(1), gamma=0.0, step_size=0.7, ridge=1e-9, **NPGLogLinear.LITERAL).learn(128)
    np.testing.assert_allclose(model.policy.theta, 2 * 0.7 * bandit.rewards, atol=2e-3)
    np.testing.assert_allclose(model.action_probabilities(0), special.softmax(1.4 * bandit.rewards[0]), atol=1e-3)


def test_a_uniform_first_action():
    model = build(NPGLogLinear, exact.random_mdp(1, 2, seed=0).to_env(2), first_action="uniform", n_steps=1000)
    model.policy.theta[0, 0] = 50
    choices = model.learn(1).rollout_buffer.actions.ravel()
    assert choices[::2].mean() == pytest.approx(0.5, abs=0.08)
    assert not choices[1::2].any()


@pytest.mark.parametrize(
    "features", ["linear", "Fourier: 2", "rff:32", "Zoomed-RFF:32,1.5", "tiles", "tiles:4,3", Duplicated()]
)
@pytest.mark.parametrize("oracle", ORACLES)
def test_every_feature_set_and_oracle_learns(features, oracle):
    env = Cue(spaces.Box(-np.inf, np.inf, (2,)) if isinstance(features, str) else None)
    model = build(NPGLogLinear, env, features=features, oracle=oracle).learn(512)
    assert prefers_the_answers(model, env)


def test_a_solved_task_stays_solved():
    env = Cue(spaces.Box(-np.inf, np.inf, (2,)))
    model = build(NPGLogLinear, env, features="fourier:2").learn(640)
    for _ in range(40):  # every return now equals V, so the advantages have no unit
        assert model.learn(64, reset_num_timesteps=False).action_probabilities(env.cues[0])[0] > 0.9


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_nearly_deterministic_policy_stays_finite(oracle):
    model = build(NPGLogLinear, Cue(), features=Duplicated(), oracle=oracle, step_size="geometric:1,100").learn(1500)
    assert model.policy.theta.isfinite().all()
    assert model.action_probabilities(np.ones(2))[2] == 1


def test_ent_coef_follows_its_schedule():
    bandit = exact.TabularMDP(np.ones((1, 2, 1)), [[1.0, 0.0]], 0.0, [1.0])
    options = NPGLogLinear.LITERAL | {"gamma": 0.0, "step_size": 1.0, "ridge": 1e-9, "ent_coef": "lin_2"}
    theta = build(NPGLogLinear, bandit.to_env(1), **options).learn(128).policy.theta
    np.testing.assert_allclose(theta[0], [1 / (1 + 1) + 1, 0], atol=1e-3)  # τ is 1, and then 0


def test_a_table_cools_unless_told_otherwise():
    model = build(NPGLogLinear, Cue(spaces.Discrete(2)))
    assert (model.ent_coef, model.gamma, model.replay_size) == (1, 0.995, 8 * 64)
    assert model.learn(640).ent_coef == 0.02 and model.replay.size() == 8 * 64
    model = build(NPGLogLinear, Cue(spaces.Discrete(2)), ent_coef="1e-1", gamma=0.9, replay_size=0).learn(128)
    assert (model.ent_coef, model.gamma, model.replay.size()) == (0.1, 0.9, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "fourier:9"}, "d = 300,000,000,000,000,000,000 .* the limit is 150,000"),
        ({"features": "tiles"}, "the limit is"),
        ({"features": "one_hot"}, "discrete observations"),
        ({"features": "rbf"}, "rff:n"),
        ({"features": "rff:0"}, "rff:n"),
        ({"features": Duplicated()}, "expected"),
        ({"oracle": "magic"}, "least_squares, lstd, td"),
        ({"learning_rate": 0.1}, "no effect"),
        ({"oracle": "td", "ridge": 0.1}, "no effect"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        build(NPGLogLinear, Cue(spaces.Box(-1, 1, (20,))), **options)


def test_too_large_a_replay_is_refused():
    with pytest.raises(ValueError, match=r"replay_size=1,000,000,000 needs .* the limit is"):
        build(NPGLogLinear, Cue(), replay_size=1e9)


def test_one_hot_features_refuse_observations_that_a_wrapper_has_changed():
    env = gym.wrappers.TransformObservation(Cue(spaces.Box(0, 3, (1,), int)), lambda obs: obs, None)
    model = build(NPGLogLinear, VecNormalize(DummyVecEnv([lambda: env])), features="one_hot")
    with pytest.raises(ValueError, match="whole observations"):
        model.learn(64)


@pytest.mark.parametrize("options", [{}, {"oracle": "td"}])
def test_giving_every_option_the_value_that_it_has_changes_nothing(options):
    usual = build(NPGLogLinear, "CartPole-v1", **options)
    given = {option.name: getattr(usual, option.name) for option in options_of(NPGLogLinear) if option.name != "max_grad_norm"}
    assert th.equal(weights(usual.learn(192)), weights(build(NPGLogLinear, "CartPole-v1", **given).learn(192)))


def test_a_table_replays_components_of_very_unequal_size():
    env = Cue(spaces.Discrete(3), spaces.MultiDiscrete([100, 2, 2, 2, 2, 2]))
    model = build(NPGLogLinear, env, n_steps=256).learn(2048)
    assert model.policy.layout.packed and model.replay.size()
    assert model.predict(np.array(env.cues), deterministic=True)[0][:, 1:].tolist() == [[0] * 5, [1] * 5]


@pytest.mark.parametrize("features", ["linear", "zoomed_rff:64", "fourier:2", "tiles:4,4"])
def test_later_observations_leave_the_policy_as_it_was(features):
    """Their range grows, and the last entry varies for the first time."""
    policy = build(NPGLogLinear, Cue(spaces.Box(-np.inf, np.inf, (3,))), features=features).policy
    earlier, later = 1 + th.randn(2, 200, 3)
    earlier[:, 2] = 7
    policy.update_statistics(earlier)
    policy.theta.normal_()
    before = policy.scores(earlier)
    assert policy.adapt_features(30 * later)
    assert th.equal(policy.scores(earlier), before)


def test_a_users_features_that_move_get_weights_that_keep_the_policy():
    class Drifting(StateFeatures):
        gain = 1.0

        def forward(self, observations):
            return nn.functional.pad(observations * self.gain + self.gain, (0, 1), value=1.0)

        def adapt(self, observations):
            self.gain *= 2
            return True

    model = build(NPGLogLinear, "CartPole-v1", features=Drifting(5), n_steps=256, step_size=1e-6)
    model.policy.theta.normal_()
    before = model.action_probabilities(STATES)
    np.testing.assert_allclose(model.learn(256).action_probabilities(STATES), before, atol=0.02)
    assert model.policy.features.gain == 2


@pytest.mark.parametrize(("codes", "high"), [((1, 2, 50), 50), ((1, 2, 50), np.inf), ((1, 2), 1000), ((1e-3, 2e-3), np.inf)])
def test_the_values_of_a_rare_signal_are_told_apart(codes, high):
    model = NPGLogLinear("LinearPolicy", DummyVecEnv([lambda: Alarm(codes, high)] * 16), seed=0).learn(16_384)
    assert model.action_probabilities(np.float32(codes)[:, None]).diagonal().min() > 0.6


@pytest.mark.parametrize(("noise", "best"), [(0.0, [1, 1, 0, 1]), (0.3, [1, 0, 1, 0])])
def test_a_table_relearns_a_changed_task(noise, best):
    env = DummyVecEnv([lambda: Contexts(noise)] * 16)
    model = NPGLogLinear("LinearPolicy", env, ent_coef=0.02, seed=0).learn(32_768)
    assert model.replay.horizon >= model.replay.size() == model.replay_size  # noise alone costs no replay
    env.set_attr("best", best)
    assert model.learn(16_384, reset_num_timesteps=False).action_probabilities(np.arange(4))[range(4), best].min() > 0.6


def test_a_tables_gaps_are_bounded_among_the_legal_actions():
    class NeverLast(Cue):
        def action_masks(self):
            return [True, True, True, False]

    model = build(NPGLogLinear, NeverLast(spaces.Discrete(2), spaces.Discrete(4)), step_size=1e-9, stray_share=0.03)
    model.policy.theta[:] = th.tensor([9.0, 8.0, -90.0, 50.0])
    expected = special.softmax([0, -1, -math.log(3 / 0.03)])
    np.testing.assert_allclose(model.learn(64).action_probabilities(0, [1, 1, 1, 0])[:3], expected, atol=1e-4)
    with pytest.raises(ValueError, match="stray_share needs"):
        build(NPGLogLinear, Cue(), stray_share=0.03)

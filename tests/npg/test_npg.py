"""NPGLogLinear's update, options and defaults."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ampo import NPGLogLinear, exact
from sb3_ampo.npg.oracles import ORACLES
from tests.support.envs import Cue, build
from tests.support.features import Duplicated
from tests.support.runs import prefers_the_answers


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
    model = build(NPGLogLinear, env, features="fourier:2").learn(512)
    for _ in range(20):  # every return now equals V, so the advantages have no unit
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


def test_a_new_scaling_keeps_the_policy():
    model = build(NPGLogLinear, gym.make("CartPole-v1"), n_steps=512).learn(3000)
    batch, policy = model._evaluate(model.rollout_buffer.rollout()), model.policy
    before = policy.probabilities(batch.transitions.observations)
    policy.features.inputs.gain *= 0.7
    shift = (policy.probabilities(batch.transitions.observations) - before).abs().mean()
    assert shift > 0.02
    batch.refit_to_new_features()
    assert (policy.probabilities(batch.transitions.observations) - before).abs().mean() < shift / 4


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

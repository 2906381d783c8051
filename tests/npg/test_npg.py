import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import special

from sb3_ampo import NPGLogLinear, exact
from sb3_ampo.arrays import numpy_twin
from sb3_ampo.exact.iterations import best_weights
from sb3_ampo.features import JointFeatures, StateFeatures, make_features
from sb3_ampo.features.base import Active
from sb3_ampo.npg.oracles import ORACLES
from tests.support.envs import Cue, MaskedBandit, build
from tests.support.runs import reaches


class Table(JointFeatures):
    def __init__(self, table):
        super().__init__(table.shape[-1])
        self.register_buffer("table", th.as_tensor(table, dtype=th.float32))

    def forward(self, observations):
        return self.table[observations]

    def value_features(self, observations):
        return th.eye(len(self.table))[observations]


class Duplicated(StateFeatures):
    def __init__(self):
        super().__init__(6)

    def forward(self, observations):
        return th.cat([observations, observations, 0 * observations], 1)


@pytest.mark.parametrize("oracle", ORACLES)
def test_the_oracles_approach_the_exact_w(oracle):
    """Under the paper's d_ρ, with features that cannot represent Q."""
    mdp, features = exact.random_mdp(5, 2, gamma=0.6, seed=0), np.random.default_rng(0).normal(size=(5, 2, 3))
    mdp, uniform = mdp.with_start(np.eye(5)[0]), np.full((5, 2), 0.5)
    options = {"batch_size": 500, "n_epochs": 30} if oracle == "td" else {}
    literal = NPGLogLinear.LITERAL | {"step_size": 0, "gae_lambda": 1.0, "gamma": 0.6, "n_steps": 20_000}
    model = build(NPGLogLinear, mdp.to_env(12), features=Table(features), oracle=oracle, **literal, **options).learn(1)
    expected = best_weights(
        features, mdp.q_values(uniform), mdp.state_action_visitation(uniform, mdp.start[:, None] * uniform)
    )
    undiscounted = best_weights(features, mdp.q_values(uniform), np.full((5, 2), 0.1))
    assert np.abs(expected - undiscounted).max() > 0.2
    np.testing.assert_allclose(model.policy.q_weights[:, 0], expected, atol=0.06)


@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.parametrize("baseline", [True, False])
def test_bootstrapping_oracles_find_a_tables_q(oracle, baseline):
    mdp = exact.random_mdp(4, 2, gamma=0.7, seed=1)
    options = {"step_size": 0, "gae_lambda": 0.5, "gamma": 0.7, "n_steps": 2000, "oracle": oracle, "baseline": baseline}
    policy = build(NPGLogLinear, mdp.to_env(5), **options | ({"n_epochs": 2} if oracle == "td" else {})).learn(16_000).policy
    expected, found = mdp.q_values(np.full((4, 2), 0.5)), policy.q_weights
    np.testing.assert_allclose(policy.predict_values(th.arange(4))[:, 0], expected.mean(1), atol=0.07)
    np.testing.assert_allclose(
        found - found.mean(1, keepdim=True) + policy.value_weights if baseline else found, expected, atol=0.07
    )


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
    model = build(NPGLogLinear, env, features=features, oracle=oracle).learn(1000)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [0, 2]].min() > 2 / 3


def test_a_solved_task_stays_solved():
    env = Cue(spaces.Box(-np.inf, np.inf, (2,)))
    model = build(NPGLogLinear, env, features="fourier:2").learn(512)
    for _ in range(20):  # every return now equals V, so the advantages have no unit
        assert model.learn(64, reset_num_timesteps=False).action_probabilities(env.cues[0])[0] > 0.9


def test_joint_features_do_not_grow_with_the_actions():
    class Rank(JointFeatures):
        def forward(self, observations):
            return th.linspace(0, 1, 50).expand(len(observations), 50).unsqueeze(-1)

    model = build(NPGLogLinear, MaskedBandit((50,)), features=Rank(1), gamma=0.5).learn(1000)
    assert model.policy.theta.shape == (1, 1)
    assert model.policy.theta.item() > 3


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_nearly_deterministic_policy_stays_finite(oracle):
    model = build(NPGLogLinear, Cue(), features=Duplicated(), oracle=oracle, step_size="geometric:1,100").learn(1500)
    assert model.policy.theta.isfinite().all()
    assert model.action_probabilities(np.ones(2))[2] == 1


@pytest.mark.parametrize("oracle", ORACLES)
def test_one_hot_on_100_000_states_stays_small(oracle):
    env = Cue(spaces.Discrete(100_000))
    model = build(NPGLogLinear, env, oracle=oracle)
    tracemalloc.start()
    model.learn(512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


def test_a_new_scaling_keeps_the_policy():
    model = build(NPGLogLinear, gym.make("CartPole-v1"), n_steps=512).learn(3000)
    batch, policy = model._evaluate(model.rollout_buffer.rollout()), model.policy
    before = policy.probabilities(batch.transitions.observations)
    policy.features.inputs.gain *= 0.7
    shift = (policy.probabilities(batch.transitions.observations) - before).abs().mean()
    assert shift > 0.02
    batch.refit_to_new_features()
    assert (policy.probabilities(batch.transitions.observations) - before).abs().mean() < shift / 4


def test_zoom_follows_the_observations_up_to_a_limit():
    space, observations = spaces.Box(-10, 10, (2,)), th.tensor([[1.0, 0.01], [-1.0, -0.01]])
    plain, zoomed = make_features("rff:4", space), make_features("zoomed_rff:4", space)
    assert zoomed.adapt(observations) and not plain.adapt(observations)
    th.testing.assert_close(zoomed.inputs(observations)[0], th.tensor([1 / 3, 5 * 0.01 / 10]))


def test_fourier_and_tiles_by_hand():
    space, x = spaces.Box(0, 4, (1,)), th.tensor([[1.0], [4.0]])
    waves = th.cos(th.pi * x / 4 * th.arange(3)) * th.tensor([1, 1, 0.5])
    th.testing.assert_close(make_features("fourier:2", space)(x), waves / 1.5)
    assert make_features("tiles:2,2", space)(x).indices.tolist() == [[0, 4], [2, 5]]


@pytest.mark.parametrize("spec", ["one_hot", "linear", "fourier:2", "rff:16", "tiles:3,4"])
def test_features_agree_between_numpy_and_torch(spec):
    space = spaces.Dict({"a": spaces.Discrete(4, start=-2), "b": spaces.MultiDiscrete([3, 2])}, seed=0)
    samples = [space.sample() for _ in range(20)]
    batch, features = {key: np.array([sample[key] for sample in samples]) for key in space}, make_features(spec, space)
    expected, found = features({key: th.as_tensor(leaf) for key, leaf in batch.items()}), numpy_twin(features).forward(batch)
    if isinstance(expected, Active):
        expected, found = expected.indices, found.indices
    np.testing.assert_allclose(found, expected, atol=1e-5)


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


@pytest.mark.parametrize("seed", range(2))
def test_the_defaults_learn_cartpole(seed):
    assert reaches(NPGLogLinear("LinearPolicy", "CartPole-v1", seed=seed, stats_window_size=10), 400, 25_000)

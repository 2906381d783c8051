"""The oracles against exact weights and Q."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import NPGLogLinear, exact
from sb3_ampo.exact.iterations import best_weights
from sb3_ampo.features import JointFeatures
from sb3_ampo.npg.design import Block, Design
from sb3_ampo.npg.oracles import ORACLES, least_squares
from tests.support.envs import build


class Table(JointFeatures):
    def __init__(self, table):
        super().__init__(table.shape[-1])
        self.register_buffer("table", th.as_tensor(table, dtype=th.float32))

    def forward(self, observations):
        return self.table[observations]

    def value_features(self, observations):
        return th.eye(len(self.table))[observations]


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


class RareState(gym.Env):
    """State 1 comes up once, and pays 1. State 0 pays noise."""

    observation_space = action_space = spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.steps == 10), {}

    def step(self, action):
        self.steps += 1
        if self.steps != 11:
            return 0, self.np_random.normal(action), True, False, {}
        self.rare_action = action
        return 0, 1.0, True, False, {}


@pytest.mark.parametrize("oracle", ["least_squares", "lstd"])
def test_one_visit_in_thousands_counts_in_full(oracle):
    env = RareState()
    policy = build(NPGLogLinear, env, oracle=oracle, step_size=0, n_steps=4096).learn(1).policy
    advantages = policy.q_weights[1] - policy.q_weights[1].mean()
    assert policy.value_weights[1, 0] + advantages[env.rare_action] == pytest.approx(1, abs=0.02)


def test_the_solver_reaches_features_of_any_rarity():
    counts = np.geomspace(1, 5000, 60).astype(int)
    features, weights = np.eye(60, dtype=np.float32).repeat(counts, 0), np.random.default_rng(0).normal(size=60)
    design = Design([Block(features, np.ones((len(features), 1), np.float32), slice(None))])
    found = least_squares(design, features @ weights, np.full(len(features), 1 / len(features)), np.zeros(60), 1e-8)
    np.testing.assert_allclose(found, weights, atol=0.01)


@pytest.mark.parametrize("oracle", ["least_squares", "lstd"])
def test_replay_of_another_policy_gives_this_policys_q(oracle):
    mdp = exact.random_mdp(4, 2, gamma=0.7, seed=1)
    options = {"gamma": 0.7, "gae_lambda": 1.0, "step_size": 0, "replay_size": 10_000, "oracle": oracle}
    model = build(NPGLogLinear, mdp.to_env(20), n_steps=3000, **options).learn(1)
    model.policy.theta[:], model.n_steps = 3 * th.as_tensor(mdp.optimal_policy), 16
    policy = model.learn(160).policy
    probabilities = model.action_probabilities(np.arange(4))
    advantages = policy.q_weights.numpy() - (probabilities * policy.q_weights.numpy()).sum(1, keepdims=True)
    expected = mdp.q_values(probabilities)
    assert np.abs(expected - mdp.q_values(np.full((4, 2), 0.5))).min() > 0.2
    np.testing.assert_allclose(policy.value_weights.numpy() + advantages, expected, atol=0.07)

"""NPGLogLinear where features are rare or actions many, and the defaults of a table."""

import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.overrides import TorchFunctionMode

from sb3_ampo import NPGLogLinear, exact
from sb3_ampo.features import JointFeatures
from sb3_ampo.npg.design import Block, Design
from sb3_ampo.npg.oracles import ORACLES, least_squares
from tests.support.envs import Cue, build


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


def test_a_table_of_format_1_goes_on_with_its_own_defaults(tmp_path):
    path = Path(__file__).parents[1] / "fixtures" / "format-1" / "npg_table.zip"
    NPGLogLinear.load(path).save(tmp_path / "again")
    old = NPGLogLinear.load(tmp_path / "again", Cue(spaces.Discrete(2)), seed=0)
    spelled_out = NPGLogLinear.load(
        path, Cue(spaces.Discrete(2)), seed=0, ridge=3e-4, replay_size=0, ent_coef=0.02, gamma=0.99
    )
    assert NPGLogLinear.load(path.with_name("npg_box.zip"), n_steps=None).n_steps == 1024
    th.testing.assert_close(old.learn(192).policy.state_dict(), spelled_out.learn(192).policy.state_dict(), atol=0, rtol=0)


def test_too_large_a_replay_is_refused():
    with pytest.raises(ValueError, match=r"replay_size=1,000,000,000 needs .* the limit is"):
        build(NPGLogLinear, Cue(), replay_size=1e9)


ITEMS = th.randn(5000, 4, generator=th.Generator().manual_seed(0))


class Catalogue(gym.Env):
    """An item pays its match with the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(len(ITEMS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taste = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.taste, {}

    def step(self, action):
        return self.taste, float(ITEMS[action].numpy() @ self.taste), True, False, {}


class Match(JointFeatures):
    def forward(self, observations):
        return observations[:, None] * ITEMS


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, th.Tensor) else 0)
        return result


@pytest.mark.parametrize("oracle", ORACLES)
def test_no_array_is_square_in_5000_actions(oracle):
    model = build(NPGLogLinear, Catalogue(), features=Match(4), oracle=oracle, n_steps=32)
    tracemalloc.start()
    with LargestTensor() as largest:
        model.learn(64)
    numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert largest.size == 32 * 5000 * 4  # the rollout's features
    assert numpy_peak < 5000**2 / 10
    theta = model.policy.theta[:, 0]
    assert theta.shape == (4,) and theta.min() > 0.7 * theta.max() > 0  # the true w is all ones

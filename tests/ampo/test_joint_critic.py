"""The critics that take a Box action as an input, against sums and integrals."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.joint_critic import BinnedCritic, GaussianCritic
from sb3_ampo.learning.heads import policy_at
from tests.support.envs import Cue, build, build_incurious

PLANE = spaces.Box(-1, 1, (2,))


class Quadratic(BinnedCritic):
    """Q = −‖M·a − s‖², in which the best value of one component depends on the other."""

    MIXING = th.tensor([[1.0, 0.8], [0.0, 0.5]])

    def normalised_q(self, features, actions):
        return -(actions @ self.MIXING.T - features).square().sum(1)


def test_a_sweep_over_bins_reads_each_components_q_as_the_mean_over_the_others():
    policy = build(AMPO, Cue(action_space=PLANE), n_bins=9).policy
    critic, state = Quadratic(2, policy.layout, [], nn.ReLU, False), th.tensor([[0.5, -0.3]])
    scores = -((th.arange(9) - th.tensor([[3.0], [5.5]])) ** 2) / 2
    first, second = scores.softmax(-1)
    pairs = th.cartesian_prod(th.arange(9), th.arange(9))
    q_table = critic.normalised_q(state, pairs / 2 - 2).reshape(9, 9)
    expected = th.stack([q_table @ second, first @ q_table])
    rows = (state.expand(10_000, 2), policy_at(policy, scores.expand(10_000, 2, 9)))
    th.testing.assert_close(critic.action_values(*rows, np.random.default_rng(0))[1].mean(0), expected, atol=0.1, rtol=0)
    values, q_taken, _ = critic.backup_values(*rows, pairs, np.random.default_rng(0))
    assert values.mean().item() == pytest.approx((first @ q_table @ second).item(), abs=0.03)
    th.testing.assert_close(q_taken, q_table.ravel())


@pytest.mark.parametrize("caution", [0.5, 0.0])
def test_caution_lowers_v_by_a_share_of_qs_deviation(monkeypatch, caution):
    """Q is the first action's bin, from −2 to 2. Under the uniform policy its mean is 0, and its mean size 10/9."""
    monkeypatch.setattr(BinnedCritic, "normalised_q", lambda self, features, actions: actions[:, 0])
    monkeypatch.setattr(AMPO, "train", lambda self: None)
    model = build(AMPO, Cue(action_space=PLANE), n_bins=9, n_steps=2048, settings={"caution": caution})
    assert model.learn(1).rollout_buffer.values.mean() == pytest.approx(-caution * 10 / 9, abs=0.03)


class Together(gym.Env):
    """Two joints pay only by their product, so each alone looks worthless to a uniform policy."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action[0] * action[1]), True, False, {}


@pytest.mark.parametrize(("agent", "n_bins"), [(AMPO, None), (MDPO, 5)])
def test_two_joints_learn_to_move_together(agent, n_bins):
    model = build_incurious(agent, Together(), n_bins=n_bins, n_steps=128).learn(2048)
    assert model.predict(0, deterministic=True)[0].prod() > 0.3


class Wavy(GaussianCritic):
    @staticmethod
    def q(first, second):
        return th.sin(2 * first) + first * second - second**2

    def normalised_q(self, features, actions):
        return self.q(*(actions * self.extent / 2).T)


def test_qs_slope_and_curvature_are_those_that_integration_gives():
    """By Stein's lemma they are E[Q·ε] and E[Q·(ε² − 1)]. The bounds clip the second entry often."""
    policy = build(AMPO, Cue(action_space=spaces.Box(np.float32([-9, -1]), np.float32([9, 1])))).policy
    critic, mu, sigma = Wavy(1, policy.layout, [], nn.ReLU, False), th.tensor([0.3, 0.7]), th.tensor([0.6, 0.4])
    noise = th.cartesian_prod(*[th.linspace(-6, 6, 401, dtype=th.float64)] * 2)
    first, second = (mu + sigma * noise).T
    weighted = (-noise.square().sum(1) / 2).softmax(0) * Wavy.q(first, second.clamp(-1, 1))
    old = policy_at(policy, th.stack([mu, sigma.log()], -1).expand(50_000, 2, 2))
    values, found = critic.action_values(th.zeros(50_000, 1), old, np.random.default_rng(0))
    expected = th.stack([weighted @ noise, weighted @ (noise**2 - 1)], -1)
    np.testing.assert_allclose(found.mean(0), expected, atol=0.015)
    backup = critic.backup_values(th.zeros(50_000, 1), old, mu[None], np.random.default_rng(1))
    np.testing.assert_allclose([values.mean(), backup.values.mean()], weighted.sum(), atol=0.01)
    th.testing.assert_close(backup.q_taken[0], Wavy.q(*mu))


@pytest.mark.parametrize("low", [-50, 0])
def test_q_stays_as_it_was_when_the_policys_extent_grows(low):
    policy = build(AMPO, Cue(action_space=spaces.Box(low, 50, (2,))), settings={"zoom": 1}).learn(64).policy
    features, choices = th.randn(2, 9, 2)
    before = policy.critic.q_taken(features, old := policy_at(policy, th.zeros(1, 2, 2)), choices)
    policy.critic.follow(replace(old, extent=th.tensor([7.0, 2.0])))
    assert before.std() > 0 and policy.critic.extent.tolist() == [7, 2]
    th.testing.assert_close(policy.critic.q_taken(features, old, choices), before)

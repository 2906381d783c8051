"""Wide bounds on a Box action: real ones are filled, and placeholders are left alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.envs.work import Joints
from sb3_ampo import AMPO
from sb3_ampo.learning.heads import policy_at
from tests.support.runs import logged


def scaled_pendulum(low, high):
    space = spaces.Box(low, high, (1,))
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: 4 * (action - low) / (high - low) - 2, space)


def first_policy(model):
    """The mean and the deviation, in the env's units."""
    normal = model.policy.get_distribution(model.policy.obs_to_tensor(model.observation_space.sample())[0]).distribution
    return normal.mean[0, 0].item(), normal.stddev[0, 0].item()


@pytest.mark.parametrize(("low", "high", "n_rollouts"), [(-2, 2, 0), (-100, 100, 5), (0, 1000, 6)])
def test_real_bounds_are_filled_before_anything_is_learned(low, high, n_rollouts):
    model = AMPO("MlpPolicy", scaled_pendulum(low, high), seed=0).learn(256 * n_rollouts)
    assert first_policy(model) == pytest.approx(((low + high) / 2, 0.7 * (high - low) / 2), rel=1e-4)
    assert model.policy.score_net.is_blank and not model.learn(256).policy.score_net.is_blank


def test_no_critics_first_weights_grow_with_the_zoom():
    model = AMPO("MlpPolicy", scaled_pendulum(-100, 100), settings={"pessimism": 1}, seed=0).learn(256 * 6)
    model.drive.learner.critic.follow(policy_at(model.policy, th.zeros(1, 1, 2)))  # these rewards need no curiosity
    for critic in (model.policy.critic, model.twin.critic, model.drive.learner.critic):
        sizes = critic.first_layer.weight.norm(dim=0)
        assert critic.extent.item() == pytest.approx(100) and 0.5 < sizes[-1] / sizes[:-1].mean() < 2


def test_placeholders_are_given_up_once_the_rewards_collapse(tmp_path):
    deviations = logged(AMPO("MlpPolicy", Joints(), seed=0), tmp_path, 256 * 5)["train/std"]
    np.testing.assert_allclose(deviations[:3], 0.7 * np.array([1, 4, 16]), rtol=1e-4)
    assert deviations[3] < 1


@pytest.mark.parametrize(("low", "high", "settings"), [(-100, 100, {"zoom": 1}), (-1e9, 1e9, {})])
def test_without_a_search_learning_starts_at_once_near_zero(low, high, settings):
    model = AMPO("MlpPolicy", scaled_pendulum(low, high), settings=settings, seed=0).learn(256)
    assert not model.policy.score_net.is_blank and max(map(abs, first_policy(model))) < 3


def test_a_policy_that_comes_with_its_weights_is_not_zoomed():
    trained, new = (AMPO("MlpPolicy", Joints(), seed=0) for _ in range(2))
    new.policy.load_state_dict(trained.learn(256 * 5).policy.state_dict())
    assert first_policy(new.learn(256))[1] < 1.5

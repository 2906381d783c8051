"""Wide bounds on a Box action: real ones are filled, and placeholders are left alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.envs.variants import rescaled
from benchmarks.envs.work import Joints
from sb3_ampo import AMPO
from sb3_ampo.learning.heads import policy_at


def first_policy(model):
    """The mean and the deviation, in the env's units."""
    normal = model.policy.get_distribution(model.policy.obs_to_tensor(model.observation_space.sample())[0]).distribution
    return normal.mean[0, 0].item(), normal.stddev[0, 0].item()


@pytest.mark.parametrize(("low", "high", "n_rollouts"), [(-2, 2, 0), (-100, 100, 5), (0, 1000, 6)])
def test_real_bounds_are_filled_before_anything_is_learned(low, high, n_rollouts):
    model = AMPO("MlpPolicy", rescaled("Pendulum-v1", low, high), seed=0).learn(256 * n_rollouts)
    assert first_policy(model) == pytest.approx(((low + high) / 2, 0.7 * (high - low) / 2), rel=1e-4)
    assert model.policy.score_net.is_blank and not model.learn(256).policy.score_net.is_blank


def test_no_critics_first_weights_grow_with_the_zoom():
    model = AMPO("MlpPolicy", rescaled("Pendulum-v1", -100, 100), settings={"pessimism": 1}, seed=0).learn(256 * 6)
    model.drive.learner.critic.follow(policy_at(model.policy, th.zeros(1, 1, 2)))  # these rewards need no curiosity
    for critic in (model.policy.critic, model.twin.critic, model.drive.learner.critic):
        sizes = critic.first_layer.weight.norm(dim=0)
        assert critic.extent.item() == pytest.approx(100) and 0.5 < sizes[-1] / sizes[:-1].mean() < 2


@pytest.mark.parametrize("seed", range(4))
def test_placeholders_are_given_up_once_the_rewards_collapse(seed):
    model = AMPO("MlpPolicy", Joints(), seed=seed)
    deviations = [first_policy(model.learn(256, reset_num_timesteps=False))[1] for _ in range(5)]
    np.testing.assert_allclose(deviations[:2], 0.7 * np.array([4, 16]), rtol=1e-4)
    assert max(deviations) < 0.7 * 100 and deviations[-1] < 1


class Cart(gym.Env):
    """Its reward is a cost of the action alone. Each entry pushes as hard as it asks, up to its limit."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, low, high, limits, steps=50):
        self.action_space, self.limits, self.steps = spaces.Box(np.float32(low), np.float32(high)), np.array(limits), steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = np.zeros(2, np.float32), 0
        return self.place, {}

    def step(self, action):
        push = action.clip(-self.limits, self.limits) / self.limits
        self.place, self.t = np.float32(0.9 * self.place + push + 0.3 * self.np_random.normal(size=2)), self.t + 1
        return self.place, -float(action @ action), self.t == self.steps, False, {}


def searched(env, **options):
    model = AMPO("MlpPolicy", env, seed=0, **options)
    while model.ranging.is_searching(model.policy, 4):
        model.learn(1, reset_num_timesteps=False)
    return model


@pytest.mark.parametrize(
    ("env", "extents"),
    [
        (Cart([-100, -100], [100, 100], [100, 100]), [100, 100]),
        (Cart([-100, -100], [100, 100], [1, 1]), [1, 1]),
        (Cart([0, 0], [100, 100], [100, 100]), [50, 50]),
        (Cart([0, 0], [100, 100], [2, 2]), [1, 1]),
        (Cart([-1, -100], [1, 100], [1, 100]), [1, 100]),
        (Cart([-1, -100], [1, 100], [1, 1]), [1, 1]),
        (Cart([-100, -100], [100, 100], [100, 100], steps=1), [1, 1]),  # nothing shows what an action does
    ],
)
def test_under_a_cost_of_the_actions_bounds_are_real_if_large_actions_do_more(env, extents):
    assert searched(env).policy.score_net.scale[::2].tolist() == extents


def test_a_rollout_that_is_too_short_to_tell_ends_the_search_narrow():
    assert searched(Cart([-100, -100], [100, 100], [100, 100]), n_steps=6).policy.score_net.scale[::2].tolist() == [1, 1]


@pytest.mark.parametrize(("low", "high"), [(-100, 100), (0, 1000)])
def test_after_the_search_the_units_of_the_action_change_nothing(low, high):
    probe, policies = np.float32([[1, 0, 0], [0, 1, 2], [-1, 0, -3]]), []
    for bounds in ((-2, 2), (low, high)):
        model = searched(rescaled("Pendulum-v1", *bounds), policy_kwargs={"optimizer_class": th.optim.SGD}, learning_rate=0.01)
        model.steps.forget(1)
        model.set_random_seed(1)
        policies.append(np.interp(model.learn(768).predict(probe, deterministic=True)[0], bounds, (-1, 1)))
    assert np.abs(policies[0]).min() > 1e-3
    np.testing.assert_allclose(*policies, rtol=0.02)


@pytest.mark.parametrize(("low", "high", "settings"), [(-100, 100, {"zoom": 1}), (-1e9, 1e9, {})])
def test_without_a_search_learning_starts_at_once_near_zero(low, high, settings):
    model = AMPO("MlpPolicy", rescaled("Pendulum-v1", low, high), settings=settings, seed=0).learn(256)
    assert not model.policy.score_net.is_blank and max(map(abs, first_policy(model))) < 3


def test_a_policy_that_comes_with_its_weights_is_not_zoomed():
    trained, new = (AMPO("MlpPolicy", Joints(), seed=0) for _ in range(2))
    new.policy.load_state_dict(trained.learn(256 * 5).policy.state_dict())
    assert first_policy(new.learn(256))[1] < 1.5

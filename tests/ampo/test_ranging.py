"""Wide bounds on a Box action: real ones are filled, and placeholders are left alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.envs.variants import rescaled, with_placeholders
from benchmarks.envs.work import Joints
from sb3_ampo import AMPO
from sb3_ampo.learning.heads import policy_at


def first_policy(model):
    """The mean and the deviation, in the env's units."""
    normal = model.policy.get_distribution(model.policy.obs_to_tensor(model.observation_space.sample())[0]).distribution
    return normal.mean[0, 0].item(), normal.stddev[0, 0].item()


@pytest.mark.parametrize(("low", "high", "n_rollouts"), [(-2, 2, 0), (-100, 100, 5), (0, 1000, 6), (0, 1e5, 9)])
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
    """Each entry pushes as hard as it asks, up to its limit. By default the reward is a cost of the action alone."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, low, high, limits, steps=50, pay=lambda action: -action @ action):
        self.action_space, self.limits = spaces.Box(np.float32(low), np.float32(high)), np.array(limits)
        self.steps, self.pay = steps, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = np.zeros(2, np.float32), 0
        return self.place, {}

    def step(self, action):
        push = action.clip(-self.limits, self.limits) / self.limits
        self.place, self.t = np.float32(0.9 * self.place + push + 0.3 * self.np_random.normal(size=2)), self.t + 1
        return self.place, float(self.pay(action)), self.t == self.steps, False, {}


def extents_of(model):
    return model.policy.score_net.scale[::2].tolist()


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
    assert extents_of(searched(env)) == extents


def free(low, high, limits, **arguments):
    return Cart([low] * 2, [high] * 2, limits, **{"pay": lambda action: 1.0} | arguments)


@pytest.mark.parametrize(("bound", "limit"), [(100, 0.5), (100, 1), (1000, 30), (1e5, 3), (np.inf, 2), (1e9, 300)])
def test_the_envs_own_clip_becomes_the_bound(bound, limit):
    model = searched(free(-bound, bound, [limit] * 2))
    layout = model.policy.layout
    for found in (extents_of(model), layout.high.tolist(), (-layout.low).tolist()):
        assert found == pytest.approx([limit] * 2, rel=0.25)  # the limits that are tried lie 19% apart


def test_of_unequal_clips_the_widest_counts_and_narrow_bounds_stay():
    assert extents_of(searched(free(-1000, 1000, [1, 30]))) == pytest.approx([30, 30], rel=0.2)
    assert searched(Cart([-1, -100], [1, 100], [1, 0.5])).policy.layout.high.tolist() == pytest.approx([1, 0.5], rel=0.2)


def test_a_one_sided_entry_starts_within_its_clip_and_keeps_its_bounds():
    model = searched(free(0, 1000, [16, 16]))
    assert extents_of(model) == pytest.approx([8, 8], rel=0.2) and model.policy.layout.half_range.tolist() == [500, 500]


@pytest.mark.parametrize(
    "env",
    [
        free(-100, 100, [1, 100]),
        free(-100, 100, [1, np.inf]),  # the moves say nothing of the second entry
        free(-100, 100, [1, 1], pay=lambda action: action[0]),
        free(-100, 100, [1e-6, 1e-6]),  # only the sign counts, at any size
    ],
)
def test_bounds_stay_real_where_large_actions_may_be_of_use(env):
    model = searched(env)
    assert extents_of(model) == model.policy.layout.high.tolist() == [100, 100]


@pytest.mark.parametrize(
    ("env", "extent"),
    [
        (free(-np.inf, np.inf, [np.inf] * 2), 1),  # it never answers
        (free(0, np.inf, [np.inf] * 2, pay=lambda action: action[0] > 50), 64),
        (free(-np.inf, np.inf, [np.inf] * 2, pay=lambda action: action[0] * np.sign(np.sin(1e4 * action[1]))), 1),
    ],
)
def test_without_bounds_or_a_clip_the_extent_is_the_first_that_the_env_answers(env, extent):
    assert extents_of(searched(env)) == [extent] * 2


def test_learning_keeps_to_a_clip_that_was_found_and_so_does_a_loaded_model(tmp_path):
    env = free(-100, 100, [2, 2], pay=lambda action: action.clip(-2, 2).sum())
    searched(env).save(tmp_path / "model")
    model = AMPO.load(tmp_path / "model", env).learn(5_000, reset_num_timesteps=False)
    assert model.policy.layout.high.tolist() == extents_of(model) == pytest.approx([2, 2], rel=0.2)
    assert 1.8 < model.predict(env.place, deterministic=True)[0].min() < 3


def test_a_task_under_placeholders_that_it_clips_gets_its_own_bounds_back():
    assert extents_of(searched(with_placeholders("Pendulum-v1", 100))) == [2]


def test_a_rollout_that_is_too_short_to_tell_ends_the_search_narrow():
    assert extents_of(searched(Cart([-100, -100], [100, 100], [100, 100]), n_steps=6)) == [1, 1]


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


def test_without_a_search_learning_starts_at_once_near_zero():
    model = AMPO("MlpPolicy", rescaled("Pendulum-v1", -100, 100), settings={"zoom": 1}, seed=0).learn(256)
    assert not model.policy.score_net.is_blank and max(map(abs, first_policy(model))) < 3


def test_a_policy_that_comes_with_its_weights_is_not_zoomed():
    trained, new = (AMPO("MlpPolicy", Joints(), seed=0) for _ in range(2))
    new.policy.load_state_dict(trained.learn(256 * 5).policy.state_dict())
    assert first_policy(new.learn(256))[1] < 1.5

"""Costs that grow without bound while a policy is poor."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.scripts.data import greedy, mean_return
from sb3_ampo import AMPO, MDPO
from sb3_ampo.learning.runaway import damping

GROWING = 2.0 ** np.arange(20)


def episodes(*costs, first_step=0):
    """Whole ones, or stretches of them from a later step on."""
    counts = th.cat([first_step + th.arange(len(episode)) for episode in costs])
    rewards = -th.as_tensor(np.concatenate(costs), dtype=th.float32)
    return SimpleNamespace(rewards=rewards, episode_steps=counts, continues=counts.roll(-1) > first_step)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (8, -100)])
def test_a_row_is_damped_by_the_cost_before_it_in_any_unit(scale, shift):
    found = damping(episodes(scale * np.r_[4, 0, GROWING] + shift), tolerance=5)
    np.testing.assert_allclose(found, np.r_[1, 1, 1, np.minimum(4 / GROWING[:-1], 1)], rtol=1e-5)


@pytest.mark.parametrize(
    "costs",
    [
        np.ones(50),
        np.r_[0, np.ones(30), 0],  # a penalty that is either there or not
        np.tile([0.1, 0.2, 1000, 0, 0.1], 10),  # a large one that does not last
        -GROWING,  # gains that grow
        np.linspace(1e6, 0, 50),  # a start that is far out
    ],
)
def test_other_rewards_are_left_alone(costs):
    assert (damping(episodes(costs, costs), tolerance=5) == 1).all()


def test_a_rows_own_cost_does_not_damp_it():
    usual, crashed = (damping(episodes(np.r_[1, 0, GROWING], [1, 1, cost, 1]), 5) for cost in (1, 1e5))
    assert th.equal(usual[:-1], crashed[:-1]) and crashed[-2] == 1 > crashed[-1]


def test_a_stretch_that_starts_inside_an_episode_begins_as_far_out_as_any():
    found = damping(episodes(np.r_[0, GROWING], np.r_[0, GROWING], first_step=5), 5)
    assert found[0] == found[21] == found.min() < 1e-4 and found[1] == 1


class Gamble(gym.Env):
    """The second action either pays a sure 60, or risks costs that run away and sum to 1,364."""

    observation_space, action_space = spaces.Discrete(8), spaces.Discrete(2)

    def __init__(self, risk):
        self.risk = risk

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.t, {}

    def step(self, action):
        self.t += 1
        if self.t == 2:
            return self.t, 0.0 if action else -60.0, not (action and self.np_random.random() < self.risk), False, {}
        return self.t, -(4.0 ** max(self.t - 2, 0)), self.t == 7, False, {}


@pytest.mark.parametrize(("risk", "best"), [(0.01, 1), (0.15, 0)])
def test_a_risk_of_costs_that_run_away_counts_at_its_mean(risk, best):
    model = AMPO("MlpPolicy", Gamble(risk), seed=0).learn(8_000)
    assert damping(model.replay.everything(), 5).min() < 0.01
    assert model.predict(1, deterministic=True)[0] == best


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_chain_of_integrators_is_regulated(agent):
    env = gym.make("benchmarks.envs:Linear-v0", system="chain", max_episode_steps=100)
    model = agent("MlpPolicy", env, seed=0).learn(12_000)
    assert mean_return(env, greedy(model)) > 4 * mean_return(env, env.unwrapped.rule)
    assert model.policy.encoder.variance.max() < 10


def test_without_such_costs_the_setting_changes_nothing():
    on, off = (AMPO("MlpPolicy", "Pendulum-v1", seed=0, settings=s).learn(1024) for s in ({}, {"runaway": 1e18}))
    np.testing.assert_array_equal(on.policy.parameters_to_vector(), off.policy.parameters_to_vector())

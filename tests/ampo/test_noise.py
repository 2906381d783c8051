"""Rewards that are mostly noise, and rewards that have none."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO


class Noise(gym.Env):
    """Whatever the action, the reward is a fresh normal draw, or else the first entry of the observation."""

    observation_space, action_space = spaces.Box(-9, 9, (20,)), spaces.Box(-1, 1, (2,))

    def __init__(self, noisy=True, length=1):
        self.noisy, self.length = noisy, length

    def observe(self):
        self.seen = self.np_random.normal(size=20).astype(np.float32)
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.t = float(self.np_random.normal() if self.noisy else self.seen[0]), self.t + 1
        return self.observe(), reward, self.t == self.length, False, {}


def values_on_new_states(env, **settings):
    model = AMPO("MlpPolicy", env, seed=0, settings=settings).learn(4096)
    states = th.randn(500, 20, generator=th.Generator().manual_seed(0))
    return states, model.policy.predict_values(states).detach().ravel()


def mean_squared_value(env, **settings):
    return values_on_new_states(env, **settings)[1].square().mean().item()


def test_rewards_that_can_be_predicted_are_learned_at_their_full_size():
    states, values = values_on_new_states(Noise(noisy=False))
    assert (values @ states[:, 0] / states[:, 0].square().sum()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("switch", "length", "share"), [("shrinkage", 1, 0.9), ("wariness", 50, 0.7)])
def test_a_critic_learns_less_of_rewards_that_are_noise(switch, length, share):
    """The true value is 0 everywhere."""
    assert mean_squared_value(Noise(length=length)) < share * mean_squared_value(Noise(length=length), **{switch: 0})


def divergence_wanted(noisy, n_steps=2048, **options):
    model = AMPO("MlpPolicy", Noise(noisy), seed=0, settings={"divergence": 0.1}, **options).learn(n_steps)
    return model.logger.name_to_value["train/divergence_wanted"]


def test_only_noise_shortens_the_default_step():
    assert divergence_wanted(noisy=True) < 0.03
    assert divergence_wanted(noisy=False) > 0.09


def test_the_first_step_is_whole_since_a_blank_critic_says_nothing_of_noise():
    assert divergence_wanted(noisy=True, n_steps=256) == pytest.approx(0.1)


def test_a_given_step_size_holds_under_noise():
    assert divergence_wanted(noisy=True, step_size="divergence:0.05") == pytest.approx(0.05)

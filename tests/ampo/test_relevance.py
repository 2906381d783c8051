"""Inputs that tell nothing fade out, and the others stay."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.signal import lfilter

from sb3_ampo import AMPO
from sb3_ampo.ampo.relevance import Relevance
from tests.support.envs import Cue, build
from tests.support.runs import weights

ROWS = 1024
ONE_EPISODE = th.ones(ROWS, dtype=th.bool)


def for_inputs(n):
    return Relevance(build(AMPO, Cue(spaces.Box(-9, 9, (n,)))).policy)


@pytest.mark.parametrize("lasting", [0, 0.8])
def test_the_spurious_share_of_each_effect_is_found(lasting):
    relevance, rng, spurious = for_inputs(4), np.random.default_rng(0), th.tensor([0, 0.5, 1, -0.5])
    for _ in range(40):
        effects = th.as_tensor(lfilter([1], [1, -lasting], rng.normal(size=(ROWS + 1, 4)), axis=0)).float()
        errors = effects.diff(dim=0) @ spurious + th.as_tensor(rng.normal(size=ROWS)).float()
        found = relevance.weigh(effects[:-1], errors, ONE_EPISODE)
    # The doubt takes a sixth of evidence that always agrees.
    th.testing.assert_close(found, 5 / 6 * spurious.clamp(min=0), atol=0.1, rtol=0)


def test_one_surprise_is_not_held_against_a_signal_that_has_gone_silent():
    relevance, event = for_inputs(1), th.zeros(ROWS, 1).index_fill(0, th.tensor(5), 1.0)
    noise = th.randn(ROWS, generator=th.Generator().manual_seed(0)) / 10
    assert relevance.weigh(event, noise - event[:, 0], ONE_EPISODE) > 0.2
    assert relevance.weigh(0 * event, noise, ONE_EPISODE) == 0


class Cluttered(gym.Env):
    """The right action is the first entry of the observation. The other 30 are noise."""

    observation_space, action_space = spaces.Box(-1, 1, (31,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 31).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, -abs(float(action[0] - self.shown[0] / 2)), True, False, {}


def test_a_policy_among_noise_inputs_is_more_precise_for_it():
    observations = np.random.default_rng(0).uniform(-1, 1, (500, 31)).astype(np.float32)

    def error(**settings):
        model = AMPO("MlpPolicy", Cluttered(), seed=0, device="cpu", settings=settings).learn(4000)
        return np.abs(model.predict(observations, deterministic=True)[0][:, 0] - observations[:, 0] / 2).mean()

    assert error() < 0.8 * error(fading=0)


def test_the_scores_lose_only_an_input_that_the_critic_has_little_use_for():
    model = build(AMPO, Cluttered()).learn(128)
    critic, scores = model.policy.critic.first_layer.weight.data, model.policy.score_net.first_layer.weight.data
    critic.fill_(1)[:, 7] = 0
    before, batch = scores.clone(), model._evaluate(model.rollout_buffer.rollout(), model._resolve()[0])
    model.relevance.weigh = lambda *_: th.ones(31)
    model.relevance.fade(model.policy, model.twin.critic, batch, 64, 0.5)
    left = critic[0, 0]
    assert 0.5 <= left < 1 and (critic[:, 8:31] == left).all() and (critic[:, 31] == 1).all()  # the last is the action
    before[:, 7] *= left
    th.testing.assert_close(scores, before)


def test_rewards_of_few_values_leave_the_inputs_alone():
    def learned(**settings):
        env = gym.wrappers.TransformReward(Cluttered(), lambda reward: float(reward > -0.3))
        return weights(AMPO("MlpPolicy", env, seed=0, device="cpu", settings=settings).learn(1500))

    assert th.equal(learned(), learned(fading=0))


def test_only_standardised_entries_can_fade():
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,)), c=spaces.MultiBinary(2), d=spaces.Box(0, 1, ()))
    assert build(AMPO, Cue(space)).policy.measured_features.tolist() == [3, 4, 7]


@pytest.mark.parametrize("options", [{"policy": "MlpLstmPolicy"}, {"policy_kwargs": {"normalize_observations": False}}])
def test_it_is_refused_where_it_would_do_nothing(options):
    assert build(AMPO, "CartPole-v1", **options).settings_in_force["fading"] == 0
    with pytest.raises(ValueError, match="needs standardised observations"):
        build(AMPO, "CartPole-v1", settings={"fading": 0.3}, **options).learn(64)


def test_a_held_policy_and_a_frozen_critic_keep_their_weights():
    model = build(AMPO, Cluttered(), n_steps=128).learn(512)
    model.policy.update_statistics = lambda *_: None
    critic, scores = model.policy.critic.first_layer.weight.requires_grad_(False), model.policy.score_net.first_layer.weight
    before = critic.clone()
    model.learn(256, reset_num_timesteps=False)
    assert th.equal(critic, before)
    model.step_size, before = 0, scores.clone()
    model.learn(256, reset_num_timesteps=False)
    assert th.equal(scores, before)

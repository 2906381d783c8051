"""The neural policy's extractors and networks."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ampo import AMPO, GridExtractor
from sb3_ampo.common.extractors import ImageExtractor
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import prefers_the_answers


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
def test_acting_computes_the_scores_that_training_does(activation):
    model = build(AMPO, gym.make("CartPole-v1"), policy_kwargs={"activation_fn": activation}).learn(256)
    observations = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    expected = model.policy.scores(th.as_tensor(observations)).detach()
    assert expected.abs().max() > 0.01
    np.testing.assert_allclose(model.policy.scorer()(observations), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "options", "units"),
    [
        (Cue(), {}, nn.Tanh),
        (Cue(), {"policy_kwargs": {"activation_fn": nn.ReLU}}, nn.ReLU),
        (Cue(), {"policy": "MlpLstmPolicy"}, nn.ReLU),
        (Cue(spaces.Box(0, 1, (8, 8, 2), bool)), {}, nn.ReLU),
        (Cue(action_space=spaces.Box(-1, 1, (2,))), {}, nn.ReLU),
    ],
)
def test_the_scores_units_follow_the_spaces_unless_they_are_given(env, options, units):
    policy = build(AMPO, env, **options).policy
    assert type(policy.score_net.hidden[-1]) is units and type(policy.critic.hidden[-1]) is nn.ReLU


def test_a_copy_of_the_weights_without_metadata_keeps_the_units():
    policy = build(AMPO, Cue()).policy
    policy.load_state_dict(dict(policy.state_dict()))
    assert type(policy.score_net.hidden[-1]) is nn.Tanh


class Dense(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim):
        super().__init__(observation_space, features_dim)
        self.net = nn.Sequential(nn.Linear(2, features_dim), nn.BatchNorm1d(features_dim), nn.Tanh())

    def forward(self, observations):
        return self.net(observations)


@pytest.mark.parametrize("shared", [True, False])
def test_custom_extractors(shared):
    extractor = {"features_extractor_class": Dense, "features_extractor_kwargs": {"features_dim": 8}}
    policy_kwargs = extractor | {"share_features_extractor": shared, "net_arch": {"pi": [16], "vf": [32]}}
    env = Cue()
    model = build_incurious(AMPO, env, policy_kwargs=policy_kwargs).learn(512)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]
    assert sum(isinstance(module, Dense) for module in model.policy.modules()) == (1 if shared else 2)
    before = model.action_probabilities(np.array(env.cues))
    model.step_size = 0
    np.testing.assert_array_equal(model.learn(128).action_probabilities(np.array(env.cues)), before)


@pytest.mark.parametrize("shared", [True, False])
def test_extract_features(shared):
    policy = build(AMPO, Cue(spaces.Discrete(3)), policy_kwargs={"share_features_extractor": shared, "net_arch": [8]}).policy
    features = policy.extract_features(th.tensor([2]))
    assert [part.tolist() for part in ([features] if shared else features)] == [[[0, 0, 1]]] * (1 if shared else 2)


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 9, (2,), np.int64), spaces.Box(-50, 90, (2,)), spaces.Box(0, 1, (2, 2, 2), bool), spaces.Discrete(3)],
)
def test_a_users_extractor_gets_the_inputs_that_ppo_gives_it(space):
    class Spy(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 1)

        def forward(self, observations):
            self.seen = observations
            return observations.flatten(1)[:, :1]

    env, options = Cue(space), {"policy_kwargs": {"features_extractor_class": Spy}}
    ours, ppo = build(AMPO, env, **options).learn(128), PPO("MlpPolicy", env, device="cpu", **options)
    for model in (ours, ppo):
        model.predict(np.array(env.cues))
    assert th.equal(ours.policy.features_extractor.seen, ppo.policy.features_extractor.seen)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (10, 10, 4), bool), spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(-1, 1, (2, 5, 7))]
)
def test_cnn_policy_takes_small_grids(space):
    env = Cue(space)
    model = build_incurious(AMPO, env, policy="CnnPolicy").learn(384)
    assert isinstance(model.policy.features_extractor, GridExtractor)
    assert model.policy.features_extractor.convolution.in_channels == min(space.shape) * (13 if space.dtype == np.uint8 else 1)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


@pytest.mark.parametrize("layer_norm", [True, False])
def test_a_push_that_would_kill_every_grid_feature_leaves_a_normalised_extractor_alive(layer_norm):
    env = Cue(spaces.Box(0, 1, (5, 5, 3), bool))
    policy = build(AMPO, env, policy="CnnPolicy", policy_kwargs={"layer_norm": layer_norm}).policy
    policy.features_extractor.dense.bias.data -= 100
    assert bool(policy.extract_features(th.as_tensor(np.array(env.cues))).any()) == layer_norm


@pytest.mark.parametrize("shape", [(84, 84, 1), (4, 84, 84)])
def test_large_float_images_get_a_cnn_of_sensible_size(shape):
    policy = build(AMPO, Cue(spaces.Box(0, 1, shape)), policy="CnnPolicy", n_steps=4).learn(4).policy
    assert isinstance(policy.features_extractor, ImageExtractor)
    assert sum(weight.numel() for weight in policy.parameters()) < 2e6


def test_cnn_policy_learns_from_pixels():
    env = Cue(spaces.Box(0, 255, (1, 36, 36), np.uint8))
    env.cues = [np.zeros((1, 36, 36), np.uint8) for _ in range(2)]
    env.cues[0][0, 8:16, 8:16] = env.cues[1][0, 8:16, 20:28] = 255
    assert prefers_the_answers(build_incurious(AMPO, env, policy="CnnPolicy", replay_ratio=4).learn(512), env)

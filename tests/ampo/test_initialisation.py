"""An extractor's first weights are fitted to its inputs, unless somebody else has chosen them."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ampo import AMPO
from sb3_ampo.ampo.initialisation import calibrate, initialise
from sb3_ampo.ampo.policies import MlpPolicy
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import prefers_the_answers

CODES = spaces.Box(0, 255, (3, 7, 7), np.uint8)


class Own(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 32)
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 32), nn.ReLU())

    def forward(self, observations):
        planes = self.layers[:2](observations)
        return self.layers[3:](planes.view(len(planes), -1))  # which needs the convolution's own order in memory


def faint_codes(n=64):
    return th.randint(6, (n, *CODES.shape), generator=th.Generator().manual_seed(0), dtype=th.uint8)


def own_policy(**options):
    return build(AMPO, Cue(CODES), policy="CnnPolicy", policy_kwargs={"features_extractor_class": Own} | options).policy


def fresh(*layers):
    th.manual_seed(0)
    return nn.Sequential(*layers).apply(initialise)


def is_standard(outputs):
    """:param outputs: with the units on the second axis"""
    units = outputs.transpose(0, 1).flatten(1)
    return units.mean(1).abs().max() < 1e-3 and abs(units.square().mean() - 1) < 1e-3


@pytest.mark.parametrize("shared", [True, False])
def test_each_layer_is_standardised_on_the_inputs_that_ppo_would_give(shared):
    policy, images = own_policy(share_features_extractor=shared), faint_codes()
    policy.update_statistics(images)
    extractors = [module for module in policy.modules() if isinstance(module, Own)]
    assert len(extractors) == 2 - shared
    for extractor in extractors:
        assert is_standard(extractor.layers[:1](images / 255))
        assert is_standard(extractor.layers[:4](images / 255))
        assert not any(layer._forward_hooks for layer in extractor.modules())


@pytest.mark.parametrize("reason", ["frozen", "loaded", "ortho_init=False", "learning has begun"])
def test_weights_that_are_not_ours_to_choose_stay(reason):
    policy = own_policy(ortho_init=reason != "ortho_init=False")
    extractor = policy.features_extractor
    if reason == "frozen":
        extractor.requires_grad_(False)
    elif reason == "loaded":
        extractor.load_state_dict({name: value + 1e-3 for name, value in extractor.state_dict().items()})
    elif reason == "learning has begun":
        nn.init.ones_(policy.critic.head.weight)
    before = deepcopy(extractor.state_dict())
    policy.update_statistics(faint_codes())
    th.testing.assert_close(extractor.state_dict(), before, atol=0, rtol=0)


def test_a_new_layer_after_a_frozen_one_is_still_standardised():
    policy, images = own_policy(), faint_codes()
    policy.features_extractor.layers[0].requires_grad_(False)
    policy.update_statistics(images)
    assert is_standard(policy.features_extractor.layers[:4](images / 255))


def test_a_model_that_was_saved_before_learning_is_calibrated_when_it_learns(tmp_path):
    AMPO("CnnPolicy", Cue(CODES), policy_kwargs={"features_extractor_class": Own}, device="cpu").save(tmp_path / "new")
    policy = AMPO.load(tmp_path / "new", device="cpu").policy
    policy.update_statistics(images := faint_codes())
    assert is_standard(policy.features_extractor.layers[:4](images / 255))


def test_the_inputs_are_those_that_a_subclass_gives_its_extractor():
    class Cropping(MlpPolicy):
        def extract_features(self, obs, features_extractor=None):
            return self.features_extractor(obs[..., :7] / 1000)

    env = Cue(spaces.Box(0, 255, (3, 7, 9), np.uint8))
    policy = build(AMPO, env, policy=Cropping, policy_kwargs={"features_extractor_class": Own}).policy
    policy.update_statistics(10 * nn.functional.pad(images := faint_codes(), (0, 2)))
    assert is_standard(policy.features_extractor.layers[:4](images / 100))


@pytest.mark.parametrize("value", [0.0, 0.3, th.nan])
def test_inputs_that_tell_nothing_change_nothing(value):
    network = fresh(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4))
    before = deepcopy(network.state_dict())
    calibrate([network], lambda: network(th.full((37, 3), value)))
    th.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("deviation", "growth"), [(1e-4, 255), (100, 1)])
def test_weights_never_shrink_and_grow_only_so_far(deviation, growth):
    network = fresh(nn.Linear(3, 8))
    before = network[0].weight.clone()
    calibrate([network], lambda: network(deviation * th.randn(64, 3)))
    th.testing.assert_close(network[0].weight, growth * before)


def test_a_layer_without_a_bias_is_only_widened():
    network, inputs = fresh(nn.Linear(3, 8, bias=False)), 0.1 * th.rand(64, 5, 3)
    calibrate([network], lambda: network(inputs))
    assert network(inputs).square().mean().item() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_a_cnn_of_ones_own_tells_codes_apart(seed):
    env = Cue(CODES)
    env.cues = [np.ones(CODES.shape, np.uint8) for _ in range(2)]
    env.cues[1][0, 3, 3] = 5
    options = {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_class": Own}, "seed": seed}
    assert prefers_the_answers(build_incurious(AMPO, env, **options).learn(640), env)

"""The extractors that PPO can use too."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_ampo import AMPO, CodeExtractor, GridExtractor, PairExtractor
from tests.support.envs import Cue, build, extremes
from tests.support.runs import weights

GRID, CODES = spaces.Box(0, 1, (8, 8, 2), bool), spaces.Box(0, 255, (7, 7, 3), np.uint8)


def ppo_features(space, observations, **policy_kwargs):
    """What PPO's extractor gives, and that extractor."""
    policy = PPO("MlpPolicy", Cue(space), policy_kwargs=policy_kwargs, seed=0, device="cpu").policy
    return policy.extract_features(policy.obs_to_tensor(observations)[0]), policy.features_extractor


def test_ppo_gets_the_pairs_that_ampo_does():
    grids = np.random.default_rng(0).random((9, *GRID.shape)) < 0.05
    expected = build(AMPO, Cue(GRID)).policy.extract_features(th.as_tensor(grids))
    assert expected.shape[1] > grids[0].size
    assert th.equal(ppo_features(GRID, grids, features_extractor_class=PairExtractor)[0], expected)


@pytest.mark.parametrize(("space", "divided"), [(CODES, True), (CODES, False), (spaces.Box(0, 20, (7, 7, 3), int), True)])
def test_ppo_gets_the_codes_that_ampo_does(space, divided):
    grids = np.random.default_rng(0).integers(15, size=(9, 7, 7, 3)).astype(np.uint8)
    ours = build(AMPO, Cue(CODES), policy="CnnPolicy", policy_kwargs={"layer_norm": False}).policy
    options = {"features_extractor_kwargs": {"normalize_images": divided}, "normalize_images": divided}
    found, extractor = ppo_features(space, grids, features_extractor_class=CodeExtractor, **options)
    ours.features_extractor.load_state_dict(extractor.state_dict(), strict=False)
    th.testing.assert_close(found, ours.extract_features(ours.obs_to_tensor(grids)[0]))


@pytest.mark.parametrize(("space", "extractor"), [(GRID, PairExtractor), (CODES, CodeExtractor), (GRID, GridExtractor)])
@pytest.mark.parametrize("agent", [PPO, AMPO])
def test_an_agent_trains_and_reloads_with_them(agent, space, extractor):
    env, options = Cue(space), {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"}
    model = agent("MlpPolicy", env, policy_kwargs={"features_extractor_class": extractor}, **options)
    first = weights(model)
    model.learn(64).save(file := io.BytesIO())
    assert th.equal(weights(agent.load(file, device="cpu")), weights(model)) and not th.equal(weights(model), first)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (CODES, {"features_extractor_class": PairExtractor}, "grid of 0 and 1"),
        (spaces.Box(0, 1, (3, 3, 500), bool), {"features_extractor_class": PairExtractor}, "the limit is"),
        (spaces.Box(0, 1, (4,)), {"features_extractor_class": CodeExtractor}, "three axes"),
        (CODES, {"features_extractor_class": CodeExtractor, "normalize_images": False}, "needs it too"),
    ],
)
def test_what_they_cannot_read_is_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        ppo_features(space, extremes(space)[1], **options)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (2, 36, 36)), spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Box(0, 1, (2, 9, 9))]
)
def test_cnn_policy_takes_images_that_are_declared_normalised(space):
    declared = {"features_extractor_kwargs": {"normalized_image": True}}
    runs = [build(AMPO, Cue(space), policy="CnnPolicy", n_steps=4, policy_kwargs=given).learn(4) for given in ({}, declared)]
    assert th.equal(*map(weights, runs))

"""Learning from images, whose background is no part of what the networks see."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ampo import AMPO, MDPO
from sb3_ampo.export import export_onnx
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import prefers_the_answers

BYTES, FLOATS = spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Box(0, 1, (1, 36, 36))
SMALL = spaces.Box(0, 255, (1, 20, 30), np.uint8)
KINDS = [
    ("CnnPolicy", BYTES),
    ("CnnPolicy", FLOATS),
    ("CnnPolicy", SMALL),
    ("CnnLstmPolicy", BYTES),
    ("MlpPolicy", BYTES),
    ("MultiInputPolicy", spaces.Dict(image=BYTES)),
]


class Own(NatureCNN):
    pass


def spotted(space=BYTES, background_seed=0):
    """Each cue is a small spot, before the same background."""
    env, leaf = Cue(space), space["image"] if isinstance(space, spaces.Dict) else space
    images = np.stack([np.random.default_rng(background_seed).integers(50, 200, leaf.shape)] * 2)
    images[0, 0, 8:12, 8:12] += 50
    images[1, 0, 8:12, 20:24] += 50
    env.images = (images if leaf.dtype == np.uint8 else images / 255).astype(leaf.dtype)
    env.cues = [{"image": image} for image in env.images] if isinstance(space, spaces.Dict) else list(env.images)
    return env


def encoded(model, env):
    images = th.as_tensor(env.images)
    if isinstance(env.observation_space, spaces.Dict):
        return model.policy.encoder({"image": images})["image"]
    return model.policy.encoder(images)


@pytest.mark.parametrize(("policy", "space"), KINDS)
def test_the_networks_see_the_same_whatever_the_background(policy, space):
    envs = [spotted(space, seed) for seed in (0, 1)]
    first, second = (encoded(build(AMPO, env, policy=policy).learn(64), env) for env in envs)
    th.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert first.abs().max().item() == pytest.approx(4)


@pytest.mark.parametrize("side", [8, 36])
@pytest.mark.parametrize(("unit", "offset"), [(255, 0), (0.01, 0), (10, -100)])
def test_a_cnn_sees_the_same_in_any_unit(side, unit, offset):
    images = th.rand(32, 2, side, side, generator=th.Generator().manual_seed(0))
    seen = []
    for batch in (images, unit * images + offset):
        policy = build(AMPO, Cue(spaces.Box(-np.inf, np.inf, images.shape[1:])), policy="CnnPolicy").policy
        policy.update_statistics(batch)
        seen.append(policy.encoder(batch))
    th.testing.assert_close(*seen, atol=1e-4, rtol=0)


@pytest.mark.parametrize("axis", [1, 3])
def test_channels_share_a_unit_unless_one_is_smaller_than_it(axis):
    """The channels are a depth, the same depth with faint noise, a colour, and one that is still dark."""
    signs = th.tensor([-1.0, 1.0]).reshape(2, 1, 1).expand(2, 8, 8)
    images = th.stack([50 + 20 * signs, 50 + 0.1 * signs, 0.5 + 0.5 * signs, 0 * signs], axis)
    policy = build(AMPO, Cue(spaces.Box(0, 100, images.shape[1:])), policy="CnnPolicy").policy
    policy.update_statistics(images)
    slopes = policy.encoder(images + 1) - policy.encoder(images)
    th.testing.assert_close(slopes.movedim(axis, -1)[0, 0, 0], 4 / th.tensor([20, 20, 1, 20]))


@pytest.mark.parametrize(("level", "gain"), [(0.0, 4), (0.3, 4 / 0.3)])
def test_a_picture_that_stands_still_at_first_is_not_blown_up(level, gain):
    policy = build(AMPO, Cue(FLOATS), policy="CnnPolicy").policy
    policy.update_statistics(images := th.full((37, 1, 36, 36), level))
    assert policy.encoder(images + 1).mean().item() == pytest.approx(gain)


@pytest.mark.parametrize(("policy", "space"), KINDS)
def test_the_background_stays_once_learning_has_begun(policy, space):
    model = build(AMPO, env := spotted(space), policy=policy).learn(64)
    before = encoded(model, env)
    model.set_env(spotted(space, background_seed=1))
    assert th.equal(encoded(model.learn(64), env), before)


@pytest.mark.parametrize("options", [{"normalize_observations": False}, {"features_extractor_class": Own}])
def test_images_can_be_left_as_ppo_has_them(options):
    model = build(AMPO, env := spotted(), policy="CnnPolicy", policy_kwargs=options).learn(64)
    th.testing.assert_close(encoded(model, env), th.as_tensor(env.images) / 255)


@pytest.mark.parametrize(
    ("policy", "space", "options", "survives"),
    [
        ("CnnPolicy", BYTES, {}, True),
        ("CnnPolicy", FLOATS, {"share_features_extractor": False}, True),
        ("CnnPolicy", BYTES, {"features_extractor_class": NatureCNN}, True),
        ("MultiInputPolicy", spaces.Dict(image=BYTES), {}, True),
        ("CnnPolicy", BYTES, {"layer_norm": False}, False),
        ("CnnPolicy", BYTES, {"features_extractor_class": Own}, False),
    ],
)
def test_a_stock_cnn_survives_a_push_that_would_kill_every_feature(policy, space, options, survives):
    env = spotted(space)
    cnns = [
        part for part in build(AMPO, env, policy=policy, policy_kwargs=options).policy.modules() if isinstance(part, NatureCNN)
    ]
    for cnn in cnns:
        cnn.linear[0].bias.data -= 100
    assert {bool(cnn(th.as_tensor(env.images) / 255).any()) for cnn in cnns} == {survives}


@pytest.mark.parametrize("n_features", [64, 512])
def test_an_image_does_not_drown_the_numbers_beside_it(n_features):
    space, options = spaces.Dict(image=BYTES, state=spaces.Box(0, 1, (4,))), {"cnn_output_dim": n_features}
    policy = build(AMPO, Cue(space), policy_kwargs={"features_extractor_kwargs": options}).policy
    policy.update_statistics(batch := {"image": th.randint(256, (64, *BYTES.shape)).byte(), "state": th.rand(64, 4)})
    image, state = (part.square().sum().item() for part in policy.critic_features(batch).split([n_features, 4], 1))
    assert 0.5 < image / state < 2


@pytest.mark.parametrize("seed", range(3))
def test_the_first_update_does_not_leap_over_a_cnns_many_features(seed):
    model = build_incurious(AMPO, spotted(), policy="CnnPolicy", seed=seed).learn(64)
    assert model.logger.name_to_value["train/divergence"] < 0.1


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_faint_spot_is_learned_saved_and_exported(agent, tmp_path):
    model = build_incurious(agent, env := spotted(), policy="CnnPolicy").learn(768)
    assert prefers_the_answers(model, env)
    model.save(tmp_path / "model")
    loaded = agent.load(tmp_path / "model", device="cpu")
    np.testing.assert_allclose(loaded.action_probabilities(env.images), model.action_probabilities(env.images), atol=1e-6)
    export_onnx(loaded, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(["probabilities"], {session.get_inputs()[0].name: env.images})[0]
    np.testing.assert_allclose(found, model.action_probabilities(env.images), atol=1e-4)


def test_a_small_ball_is_caught_before_a_pattern():
    env = gym.make("benchmarks.envs:BusyCatch-v0")
    model = AMPO("CnnPolicy", env, seed=0, device="cpu").learn(10_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > -0.2

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.export import export_onnx
from tests.envs import Cue, MaskedBandit, build, extremes

KEYED = spaces.Dict({"position": spaces.Box(-1, 1, (2,), np.float64), "room": spaces.Discrete(4, start=1)})


def run_exported(model, folder, inputs, **options):
    export_onnx(model, folder / "policy.onnx", **options)
    assert [path.name for path in folder.iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    assert len(session.run(None, {name: value[:1] for name, value in inputs.items()})[0]) == 1
    return session.run(["action", "probabilities"], inputs)


def assert_agrees(model, outputs, observations, masks=None):
    expected = model.action_probabilities(observations, masks)
    np.testing.assert_allclose(outputs[1], expected, atol=2e-5)
    assert expected.std() > 0.01
    np.testing.assert_array_equal(
        outputs[0], model.predict(observations, deterministic=True, action_masks=masks)[0], strict=True
    )


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:0.5", "tsallis:1.5", "tsallis:3", "hyperbolic:1"])
def test_every_map_with_masks(spec, tmp_path):
    model, rng = build(AMPO, MaskedBandit((5, 3)), mirror_map=spec).learn(256), np.random.default_rng(0)
    observations, masks = rng.normal(size=(300, 1)).astype(np.float32), rng.random((300, 8)) < 0.7
    masks[:, [2, 5]] = True
    outputs = run_exported(model, tmp_path, {"observation": observations, "action_masks": masks})
    assert_agrees(model, outputs, observations, masks)
    assert (outputs[1][~masks] == 0).all()


@pytest.mark.parametrize(
    ("agent", "observation_space", "action_space", "options"),
    [
        (MDPO, KEYED, spaces.Box(-2, 2, (2,)), {}),
        (AMPO, spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.MultiBinary([2, 2]), {"policy": "CnnPolicy"}),
        (AMPO, spaces.Box(0, 1, (4, 4, 2), bool), None, {}),
        (NPGLogLinear, spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3, start=-1), {}),
        (NPGLogLinear, spaces.Discrete(5, start=2), None, {}),
        (NPGLogLinear, KEYED, None, {"features": "tiles:4,2"}),
        (NPGLogLinear, None, None, {"features": "fourier:2"}),
    ],
)
def test_spaces_and_features(agent, observation_space, action_space, options, tmp_path):
    model = build(agent, Cue(observation_space, action_space), **options).learn(256)
    space = model.observation_space  # an image's channels come first here
    space.seed(0)
    samples = extremes(space) + [space.sample() for _ in range(9)]
    keyed = observation_space is KEYED
    observations = {key: np.array([sample[key] for sample in samples]) for key in KEYED} if keyed else np.array(samples)
    assert_agrees(model, run_exported(model, tmp_path, observations if keyed else {"observation": observations}), observations)


def test_vec_normalize_can_be_built_in(tmp_path):
    env = VecNormalize(make_vec_env(lambda: Cue(spaces.Box(0, 50, (2,)))))
    model, raw = build(AMPO, env).learn(256), np.float32([[0, 5], [20, 30], [50, 400]])
    assert_agrees(model, run_exported(model, tmp_path, {"observation": raw}, vec_normalize=env), env.normalize_obs(raw))

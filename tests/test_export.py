import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.export import export_onnx
from tests.spaces.test_hybrid import Ends
from tests.support.envs import Cue, MaskedBandit, build, extremes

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
        (AMPO, spaces.Box(0, 1, (2, 8, 9), bool), None, {}),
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


def test_a_recurrent_policy_takes_and_gives_its_state(tmp_path):
    env = MaskedBandit((5, 3))
    model = build(AMPO, env, policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4, "n_lstm_layers": 2}).learn(256)
    export_onnx(model, tmp_path / "policy.onnx")
    session, masks = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.ones((3, 8), bool)
    hidden, cell = state = np.zeros((2, 2, 3, 4), np.float32)
    for observations in np.random.default_rng(0).normal(size=(4, 3, 1)).astype(np.float32):
        inputs = {"observation": observations, "action_masks": masks, "hidden": hidden, "cell": cell}
        probabilities, hidden, cell = session.run(["probabilities", "next_hidden", "next_cell"], inputs)
        np.testing.assert_allclose(probabilities, model.action_probabilities(observations, masks, state=state), atol=2e-5)
        state = model.predict(observations, state, action_masks=masks)[1]
    np.testing.assert_allclose([hidden, cell], state, atol=2e-5)


def test_a_hybrid_action_and_a_mask_in_the_observation(tmp_path):
    action_space = spaces.Dict(force=spaces.Box(-1, 1, (1,)), tool=spaces.Discrete(3))
    model = build(AMPO, Ends(spaces.Dict(action_mask=spaces.MultiBinary(3)), action_space)).learn(128)
    export_onnx(model, tmp_path / "policy.onnx")
    inputs = {"action_mask": np.eye(3, dtype=np.int8)}
    forces, tools = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action/force", "action/tool"], inputs)
    assert tools.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(forces, [action["force"] for action in model.predict(inputs, deterministic=True)[0]])

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.ampo import MlpPolicy
from sb3_ampo.export import export_onnx
from tests.support.deployed_envs import Drift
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
    actions = model.predict(observations, deterministic=True, action_masks=masks)[0]
    np.testing.assert_allclose(outputs[0], actions, atol=1e-5, strict=True)  # a Gaussian's mean has the graph's rounding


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


def cartpole():
    return make_vec_env(lambda: gym.make("CartPole-v1"), seed=0)


@pytest.mark.parametrize("statistics_first", [True, False])
def test_statistics_are_built_in_on_either_side_of_a_frame_stack(statistics_first, tmp_path):
    env = VecFrameStack(VecNormalize(cartpole()), 3) if statistics_first else VecNormalize(VecFrameStack(cartpole(), 3))
    model, bare = build(AMPO, env).learn(256), VecFrameStack(cartpole(), 3)
    model.get_vec_normalize_env().training = False
    env.seed(0)
    seen, raw = [env.reset().copy()], [bare.reset().copy()]
    for _ in range(30):  # over the ends of episodes, after which the stack is padded
        seen.append(env.step(np.array([1]))[0].copy())
        raw.append(bare.step(np.array([1]))[0].copy())
    assert_agrees(model, run_exported(model, tmp_path, {"observation": np.concatenate(raw)}), np.concatenate(seen))


def test_statistics_that_are_not_at_hand_must_be_given(tmp_path):
    env, raw = VecNormalize(make_vec_env(lambda: Cue(spaces.Box(0, 50, (2,))))), np.float32([[0, 5], [20, 30], [50, 400]])
    build(AMPO, env).learn(256).save(tmp_path / "model")
    for model in (AMPO.load(tmp_path / "model"), AMPO.load(tmp_path / "model", VecNormalize(env.venv))):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            export_onnx(model, tmp_path / "out" / "policy.onnx")
    outputs = run_exported(model, tmp_path / "out", {"observation": raw}, vec_normalize=env)
    assert_agrees(model, outputs, env.normalize_obs(raw))
    assert_agrees(model, run_exported(model, tmp_path / "out", {"observation": raw / 50}, vec_normalize=False), raw / 50)


def test_an_unknown_wrapper_over_the_statistics_is_refused(tmp_path):
    class Doubling(VecEnvWrapper):
        def reset(self):
            return 2 * self.venv.reset()

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            return 2 * observations, *rest

    for raw in (False, True):
        with pytest.raises(ValueError, match="Doubling"):
            export_onnx(build(AMPO, Doubling(VecNormalize(cartpole()))), tmp_path / "policy.onnx", raw_observations=raw)


MIXED = spaces.Dict(
    amount=spaces.Box(2, 8, (1,), np.int32), force=spaces.Box(-1, 1, (2,)), on=spaces.MultiBinary(1), tool=spaces.Discrete(3)
)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (AMPO, {}),
        (MDPO, {"mirror_map": "l2"}),
        (AMPO, {"policy": "MultiInputLstmPolicy"}),
        (NPGLogLinear, {"features": "tiles:4,2"}),
    ],
)
def test_a_bad_input_spoils_its_own_row_and_no_other(agent, options, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Drift(KEYED, MIXED)]), norm_obs_keys=["position"])
    model = build(agent, env, **options).learn(64)
    export_onnx(model, tmp_path / "policy.onnx")
    inputs = {
        "position": np.array([[0.5, 0], [np.nan, 0], [0, -np.inf], [1e300, 0], [0, 0]]),
        "room": np.array([1, 1, 1, 1, 9]),
    }
    if model.policy.recurrent:
        inputs |= {name: np.zeros((1, 5, model.policy.lstm_hidden_size), np.float32) for name in ("hidden", "cell")}
        inputs["room"][4], inputs["cell"][0, 4, 0] = 1, np.inf
    amount, force, on, tool, probabilities, *memory = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    for output in (force, probabilities, *(part[0] for part in memory)):
        assert np.isfinite(output[0]).all() and np.isnan(output[1:]).all()
    assert (amount[1:] == 5).all() and (on[1:] == 0).all() and (tool[1:] == np.iinfo(np.int64).min).all()
    (wanted,), _ = model.predict(env.normalize_obs({key: inputs[key][:1] for key in KEYED}), deterministic=True)
    assert (amount[0], tool[0]) == (wanted["amount"], wanted["tool"])


class Contrary(MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return 2 - super()._predict(observation, deterministic)


class Mirrored(MlpPolicy):
    def project(self, scores, legal=None):
        return super().project(scores, legal).flip(-1)


class Timid(MlpPolicy):
    def choose(self, probabilities, deterministic):
        return probabilities.argmin(-1) if deterministic else super().choose(probabilities, False)


class OwnForward(MlpPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(-obs, deterministic)


class InNumpy(MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return th.as_tensor([int(row[0] > 0) for row in observation.tolist()])


@pytest.mark.parametrize("policy", [Contrary, Mirrored, Timid])
def test_a_policys_own_way_to_act_is_in_the_graph(policy, tmp_path):
    model, observations = build(AMPO, Cue(), policy=policy).learn(256), np.float32(Cue().cues)
    assert_agrees(model, run_exported(model, tmp_path, {"observation": observations}), observations)


@pytest.mark.parametrize(
    ("policy", "env", "name"),
    [
        (OwnForward, Cue, "OwnForward.forward"),
        (InNumpy, Cue, "InNumpy._predict"),
        (Mirrored, MaskedBandit, "Mirrored.project"),
    ],
)
def test_a_way_to_act_that_the_graph_cannot_hold_is_refused_by_name(policy, env, name, tmp_path):
    model = build(AMPO, env(), policy=policy).learn(1, callback=lambda *_: False)
    with pytest.raises(ValueError, match=name):
        export_onnx(model, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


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
    model = build(AMPO, Drift(spaces.Dict(action_mask=spaces.MultiBinary(3)), action_space)).learn(128)
    export_onnx(model, tmp_path / "policy.onnx")
    inputs = {"action_mask": np.eye(3, dtype=np.int8)}
    forces, tools = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action/force", "action/tool"], inputs)
    assert tools.tolist() == [0, 1, 2]
    predicted = [action["force"] for action in model.predict(inputs, deterministic=True)[0]]
    np.testing.assert_allclose(forces, predicted, atol=1e-6)  # the two runtimes round differently

"""Each part of the agents on a GPU. The same tests run on the CPU, so that they stay in order where there is none."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.export import export_onnx
from tests.fixtures.cases import CASES, FORMAT_2, MIXED, REPLAYS, pixels, predictions
from tests.fixtures.envs import MaskedNoise, Noise
from tests.support.envs import Cue, build, every_agent
from tests.support.goal_envs import Ladder
from tests.support.log_envs import Counter, logs_of
from tests.support.maps import Softplus
from tests.test_migration import FIXTURES, each_of, recorded

needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
BOX, UNBOUNDED = spaces.Box(-2, 2, (2,)), spaces.Box(-np.inf, np.inf, (2,))
LATE = {"pessimism": 0.5, "sampling": 0.5, "dropout": 0.1}  # what only an old run, or a high replay ratio, would reach


def paying(reward, **arguments):
    return lambda: gym.wrappers.TransformReward(Noise(**arguments), reward)


USES = FORMAT_2 | {
    "late": (AMPO, "MlpPolicy", lambda: Noise(action_space=BOX), {"settings": LATE}),
    "literal": (AMPO, "MlpPolicy", lambda: Noise(action_space=BOX), AMPO.LITERAL),
    "bins": (MDPO, "MlpPolicy", lambda: Noise(action_space=BOX), {"n_bins": [3, 4], "ent_coef": 0.1}),
    "unbounded": (AMPO, "MlpPolicy", lambda: Noise(action_space=UNBOUNDED), {}),
    "between_bins": (AMPO, "MlpPolicy", lambda: Noise(action_space=BOX), {"mirror_map": "l2"}),
    "own_map": (AMPO, "MlpPolicy", MaskedNoise, {"mirror_map": Softplus(), "state_weighting": "discounted"}),
    "piecewise": (AMPO, "MlpPolicy", Noise, {"mirror_map": "piecewise:1,2", "doubly_robust": True}),
    "hyperbolic": (MDPO, "MlpPolicy", Noise, {"mirror_map": "hyperbolic:1"}),
    "costs": (AMPO, "MlpPolicy", paying(lambda reward: -reward), {}),
    "curious_table": (AMPO, "MlpPolicy", paying(lambda _: 0.0, observation_space=spaces.Discrete(5)), {}),
    "box_pixels": (AMPO, "CnnPolicy", lambda: Noise(pixels(36, 36, 1), BOX), {}),
    "curious_box": (AMPO, "MlpPolicy", paying(lambda reward: float(reward == 0.25), action_space=BOX), {}),
    "lstm_pixels": (AMPO, "CnnLstmPolicy", lambda: Noise(pixels(8, 8, 3), BOX), {}),
    "lstm_keys": (MDPO, "MultiInputLstmPolicy", lambda: Noise(MIXED), {}),
    "npg_box": (NPGLogLinear, "LinearPolicy", lambda: Noise(MIXED, BOX), {"features": "tiles:4,2", "oracle": "lstd"}),
    "npg_masks": (NPGLogLinear, "LinearPolicy", MaskedNoise, {"features": "fourier:2", "oracle": "td"}),
}
every_use = pytest.mark.parametrize("name", USES)


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


def trained(name, device, **changes):
    agent, policy, make_env, options = USES[name]
    return build(agent, make_env(), policy=policy, device=device, **options | {"n_steps": 64} | changes).learn(192)


def predicted(model, make_env):
    return predictions(model.policy, make_env().unwrapped)


def assert_alike(found, expected, tolerance=1e-4):
    for key in ("probabilities", "values"):
        np.testing.assert_allclose(found[key], expected[key], atol=tolerance, rtol=tolerance)


@every_device
@every_use
def test_a_model_moves_between_devices_with_its_replay_and_learns_on(name, device, tmp_path):
    model, make_env = trained(name, device), USES[name][2]
    for target in ("cpu", device):
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "replay")
        before, n_steps = predicted(model, make_env), model.replay.size()
        model = type(model).load(tmp_path / "model", make_env(), device=target)
        model.load_replay_buffer(tmp_path / "replay")
        assert (model.policy.device.type, model.replay.size()) == (target, n_steps)
        assert_alike(predicted(model, make_env), before)
        assert predicted(model.learn(64, reset_num_timesteps=False), make_env) != before


@needs_gpu
@every_use
def test_an_update_is_the_same_as_on_the_cpu(name):
    """By plain gradient steps, since Adam's and Soap's blow the rounding of a tiny gradient up to a whole step."""
    agent, _, make_env, options = USES[name]
    policy_kwargs = options.get("policy_kwargs", {}) | {"optimizer_class": th.optim.SGD}
    changes = {} if agent is NPGLogLinear else {"policy_kwargs": policy_kwargs, "learning_rate": 0.003}
    tolerance = 0.01 if agent is NPGLogLinear else 1e-4  # its solvers stop early, at a point that rounding moves
    assert_alike(*(predicted(trained(name, device, **changes), make_env) for device in ("cuda", "cpu")), tolerance)


@needs_gpu
@each_of(CASES)
def test_a_releases_model_opens(folder, name):
    agent, _, make_env, _ = CASES[folder][name]
    model = agent.load(FIXTURES / folder / name, make_env(), device="cuda")
    assert_alike(predicted(model, make_env), recorded(folder, name))
    if name in REPLAYS[folder]:
        model.load_replay_buffer(FIXTURES / folder / f"{name}_replay.pkl")
    assert predicted(model.learn(1), make_env)["values"] != pytest.approx(recorded(folder, name)["values"], abs=1e-4)


@every_device
@every_agent
def test_pixels_are_learned(agent, device):
    env = Cue(pixels(36, 36, 1))
    model = build(agent, env, device=device, **{} if agent is NPGLogLinear else {"policy": "CnnPolicy"}).learn(640)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


@every_device
@every_agent
def test_demonstrations_are_cloned(agent, device):
    env = Cue()
    model = build(agent, env, device=device).pretrain(np.array(env.cues), np.array([2, 1]), n_steps=50)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [2, 1]


@every_device
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), BOX])
def test_logs_are_learned_from_under_normalisation(action_space, device):
    action_space.seed(0)
    env = VecNormalize(make_vec_env(lambda: Counter(action_space), 2))
    logs = logs_of(Counter(action_space), lambda _: action_space.sample(), 400)
    model = build(AMPO, env, device=device).pretrain(**logs, n_steps=100).learn(256)
    assert model.predict(env.reset(), deterministic=True)[0].mean() > logs["actions"].mean() + 0.3


@every_device
def test_goals_are_pasted_in_under_normalisation(device):
    def values(n_sampled_goal):
        env = VecNormalize(make_vec_env(Ladder, 2), norm_reward=False)
        model = build(AMPO, env, device=device, n_sampled_goal=n_sampled_goal).learn(512)
        return model.policy.value_moments[0].item()

    assert values(4) > values(0)


@needs_gpu
def test_export_leaves_the_model_where_it_is(tmp_path):
    model, observations = trained("joint", "cuda"), np.stack(Noise().probes())
    export_onnx(model, tmp_path / "policy.onnx")
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"observation": observations})[0]
    np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-4)
    assert model.policy.device.type == "cuda"

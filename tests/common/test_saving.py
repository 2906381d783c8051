"""Saving and loading models, policies, parameters and replays."""

import copy
import io
import json
import threading
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.common.saving import saved_fields
from sb3_ampo.migration import FORMAT_VERSION
from sb3_ampo.mirror_maps import Tsallis
from sb3_ampo.schedules import Geometric
from tests.support import features, maps
from tests.support.envs import Cue, Scripted, build, every_agent
from tests.support.runs import STATES, weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@every_agent
@pytest.mark.parametrize("step_size", ["geometric:0.1,1.2", "divergence:0.01"])
def test_a_resumed_run_equals_one_that_never_stopped(agent, step_size, path):
    model = build(agent, "CartPole-v1", step_size=step_size).learn(192)
    model.save(path)
    model.save_replay_buffer(path.with_name("replay"))
    results, loaded = [], agent.load(path)
    loaded.load_replay_buffer(path.with_name("replay"))
    for run in (model, loaded):
        run.set_env(gym.make("CartPole-v1"))
        run.env.seed(7)  # the agent's own generator goes on from where it was saved
        results.append(weights(run.learn(128, reset_num_timesteps=False)))
        assert run.num_timesteps == 320
    assert th.equal(*results)


@every_agent
def test_load_with_other_envs_and_changed_options(agent, path):
    (saved := build(agent, "CartPole-v1", n_steps=None).learn(1)).save(path)
    env = make_vec_env(lambda: gym.make("CartPole-v1"), 4)
    model = agent.load(path, env, gamma="0.9", step_size=0.25).learn(1)
    assert model.num_timesteps == saved.num_timesteps
    assert (model.rollout_buffer.gamma, model.logger.name_to_value["train/step_size"]) == (0.9, 0.25)
    with pytest.raises(ValueError, match="gamma"):
        agent.load(path, gamma=2)
    with pytest.raises(TypeError, match="Did you mean 'gamma'"):
        agent.load(path, gama=0.9)


def test_a_changed_map_takes_effect_and_changed_features_are_refused(path):
    model = build(AMPO, Cue())
    model.policy.score_net.head.bias.data[2] = 2
    model.save(path)
    assert AMPO.load(path, mirror_map="l2").action_probabilities(np.ones(2)).tolist() == [0, 0, 1]
    build(NPGLogLinear, Cue(), features="rff:4").save(path)
    assert NPGLogLinear.load(path, features="RFF: 4").policy.features.n_features == 4
    with pytest.raises(ValueError, match="features cannot change"):
        NPGLogLinear.load(path, features="fourier:1")


@every_agent
def test_load_as_the_zoo_does(agent, path):
    model = build(agent, "CartPole-v1").learn(128)
    model.save(path)
    zeros = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    loaded = agent.load(path, custom_objects=zeros, seed=3)
    np.testing.assert_array_equal(loaded.action_probabilities(STATES), model.action_probabilities(STATES))
    with pytest.raises(ValueError, match="needs an env"):
        loaded.learn(1)


def test_our_own_choices_are_saved_as_plain_data(path):
    build(AMPO, Cue(), mirror_map=Tsallis(1.5), step_size=Geometric(1.0, 1.1, 9.0), learning_rate="lin_0.001").save(path)
    fields = saved_fields(path)
    assert (fields["mirror_map"], fields["step_size"]) == ("tsallis:1.5", "geometric:1.0,1.1,9.0")
    assert (fields["learning_rate"], fields["format_version"]) == ("lin_0.001", FORMAT_VERSION)
    build(NPGLogLinear, Cue()).save(path)
    assert saved_fields(path)["features"].startswith("zoomed_rff:")


@pytest.mark.parametrize(
    ("agent", "option", "module", "name"),
    [(AMPO, "mirror_map", maps, "Softplus"), (NPGLogLinear, "features", features, "Duplicated")],
)
def test_a_users_object_is_restored_or_loading_fails(agent, option, module, name, path, monkeypatch):
    model = build(agent, Cue(), **{option: getattr(module, name)()}).learn(128)
    model.save(path)
    np.testing.assert_array_equal(agent.load(path).action_probabilities(np.ones(2)), model.action_probabilities(np.ones(2)))
    monkeypatch.delattr(module, name)
    with pytest.raises(ValueError, match=f"cannot be restored.*{option}"):
        agent.load(path)


class Unrestorable:
    def __call__(self, progress):
        return 1e-3

    def __reduce__(self):
        return int, ("1", 2, 3)


@every_agent
def test_a_keyword_replaces_a_schedule_that_cannot_be_restored(agent):
    build(agent, Cue(), step_size=Unrestorable()).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="cannot be restored"):
        agent.load(file)
    assert agent.load(file, step_size=0.25).step_size == 0.25


@every_agent
def test_a_failed_save_leaves_the_earlier_file(agent, path):
    model = build(agent, Cue())
    model.save(path)
    earlier = path.read_bytes()
    model.unpicklable = threading.Lock()
    with pytest.raises(TypeError):
        model.save(path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


def test_names_with_dots_and_file_objects(tmp_path):
    model, stream = build(AMPO, Cue()), io.BytesIO()
    model.save(tmp_path / "new" / "eta_0.5")
    model.save(stream)
    assert (tmp_path / "new" / "eta_0.5.zip").exists()
    assert th.equal(weights(AMPO.load(tmp_path / "new" / "eta_0.5")), weights(AMPO.load(stream)))


def test_files_of_another_kind_are_refused(path, tmp_path):
    PPO("MlpPolicy", Cue()).save(path)
    with pytest.raises(ValueError, match="another library"):
        AMPO.load(path)
    build(NPGLogLinear, Cue()).save(path)
    with pytest.raises(ValueError, match="NPGLogLinear, not AMPO"):
        AMPO.load(path)
    with zipfile.ZipFile(tmp_path / "future.zip", "w") as archive:
        archive.writestr("data", json.dumps(saved_fields(path) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="upgrade"):
        NPGLogLinear.load(tmp_path / "future.zip")


@every_agent
def test_loading_without_vec_normalize_warns_once(agent, path):
    build(agent, VecNormalize(make_vec_env(Cue))).learn(64).save(path)
    with pytest.warns(UserWarning, match="VecNormalize") as caught:
        agent.load(path, Cue()).learn(64)
    assert len(caught) == 1


@every_agent
def test_the_policy_alone_and_the_parameters_alone(agent, tmp_path):
    options = {} if agent is NPGLogLinear else {"mirror_map": "l2", "policy_kwargs": {"share_features_extractor": False}}
    model = build(agent, "CartPole-v1", **options).learn(256)
    model.policy.save(tmp_path / "policy.pth")
    copy = build(agent, "CartPole-v1", seed=5, **options)
    copy.set_parameters(model.get_parameters())
    for other in (type(model.policy).load(tmp_path / "policy.pth", "cpu"), copy):
        np.testing.assert_array_equal(other.action_probabilities(STATES), model.action_probabilities(STATES))


@every_agent
def test_checkpoint_callback_saves_the_replay(agent, tmp_path):
    model = build(agent, Scripted([1.0] * 5)).learn(192, CheckpointCallback(150, str(tmp_path), save_replay_buffer=True))
    model.load_replay_buffer(path := tmp_path / "rl_model_replay_buffer_150_steps.pkl")
    assert model.replay_buffer.size() == (0 if agent is NPGLogLinear else 128)
    with pytest.raises(ValueError, match="other spaces"):
        build(agent, Cue()).load_replay_buffer(path)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (AMPO, {"settings": {"averaging": 0.8, "half_life": 100}}),
        (MDPO, {"step_size": "geometric:0.1,1.2"}),
        (NPGLogLinear, {}),
    ],
)
def test_set_parameters_goes_on_as_load_does(agent, options, path):
    (model := build(agent, "CartPole-v1", **options).learn(192)).save(path)
    runs = [agent.load(path, gym.make("CartPole-v1"))]
    for source in (path, copy.deepcopy(model.get_parameters())):
        runs.append(build(agent, "CartPole-v1", seed=5, **options))
        runs[-1].set_parameters(source)
    for run in runs:
        run.set_random_seed(7)
        run.learn(128)
    assert th.equal(weights(runs[0]), weights(runs[1])) and th.equal(weights(runs[0]), weights(runs[2]))


@pytest.mark.parametrize(("agent", "n_bins"), [(AMPO, None), (MDPO, 4), (NPGLogLinear, None)])
def test_changed_defaults_do_not_reach_a_saved_model(agent, n_bins, path, monkeypatch):
    env = Cue(action_space=spaces.Box(-1, 1, (2,)))
    model = build(agent, env, n_bins=n_bins).learn(128)
    model.save(path)
    model.policy.save(path.with_name("policy"))
    monkeypatch.setattr("sb3_ampo.ampo.architecture.default_widths", lambda *_: {"pi": [3], "vf": [5, 5, 5]})
    monkeypatch.setattr("sb3_ampo.ampo.architecture.choose_encoder", lambda *_: "float")
    monkeypatch.setattr("sb3_ampo.spaces.components.DEFAULT_BINS", 13)
    assert len(weights(build(agent, env, n_bins=n_bins))) != len(weights(model))
    for loaded in (agent.load(path), type(model.policy).load(path.with_name("policy"), "cpu")):
        np.testing.assert_array_equal(loaded.action_probabilities(np.ones(2)), model.action_probabilities(np.ones(2)))
    assert agent.load(path, env).learn(64).num_timesteps == 64


def test_the_last_image_is_saved_as_any_numpy_reads_it(path):
    """A transposed view is pickled in a way that NumPy 2.0 does not know."""
    (model := build(AMPO, Cue(spaces.Box(0, 255, (6, 6, 3), np.uint8)), policy="CnnPolicy").learn(64)).save(path)
    saved = load_from_zip_file(path)[0]["_last_obs"]
    assert saved.flags.c_contiguous and np.array_equal(saved, model._last_obs)


def test_a_last_observation_that_cannot_be_restored_costs_only_a_reset(path):
    twin = build(AMPO, Cue())
    twin._last_obs = np.array([Unrestorable()])
    twin.save(path)
    assert AMPO.load(path, Cue()).learn(64, reset_num_timesteps=False).num_timesteps == 64
    with pytest.warns(UserWarning, match="_last_obs"):
        assert AMPO.load(path)._last_obs is None

"""``sb3-ampo export``, and the saved agents that it shares with ``evaluate``."""

import re
from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ampo import AMPO
from sb3_ampo.cli import export
from sb3_ampo.cli.main import main
from sb3_ampo.cli.saved import SavedAgent

ENVS = "tests.support.deployed_envs"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(env, *options):
    words = ["train", "--env", env, "--timesteps", "128", "--seed", "0", "--eval-episodes", "0", "--out", "run", "n_steps=64"]
    assert main([*words, *options]) == 0


def inputs_of(path):
    return {tensor.name: tensor.shape[1:] for tensor in onnxruntime.InferenceSession(path).get_inputs()}


def test_the_graph_plays_the_bare_env_as_evaluate_does(capsys):
    train("CartPole-v1", "normalize=true", "frame_stack=3")
    assert main(["export", "run", "policy.onnx", "--steps", "50"]) == 0
    assert main(["evaluate", "run", "--episodes", "1", "--seed", "3"]) == 0
    session, env, total, done = onnxruntime.InferenceSession("policy.onnx"), gym.make("CartPole-v1"), 0, False
    observation, frames = env.reset(seed=3)[0], np.zeros((1, 12), np.float32)
    while not done:
        action, frames = session.run(["action", "next_frames"], {"observation": observation[None], "frames": frames})
        observation, reward, *ends, _ = env.step(action[0])
        total, done = total + reward, any(ends)
    assert f"episodes: {total:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "options", "inputs"),
    [
        ("Camera-v0", ["frame_stack=2", "policy=CnnPolicy"], {"observation": [8, 8, 3], "frames": [8, 8, 6]}),
        ("Keyed-v0", ["normalize=true", "frame_stack=2"], {"position": [2], "frames/position": [4]}),
        ("Workshop-v0", ["env_kwargs={wage: 2}", "policy=MultiInputLstmPolicy"], {"1": [], "action_masks": [3]}),
    ],
)
def test_images_keys_masks_and_memory(env, options, inputs, capsys):
    train(f"{ENVS}:{env}", *options)
    assert main(["export", "run", "policy.onnx", "--steps", "20"]) == 0
    assert "20 steps of 4 episodes" in capsys.readouterr().out
    assert inputs.items() <= inputs_of("policy.onnx").items()


def test_a_graph_that_acts_differently_replaces_nothing(tmp_path, monkeypatch, capsys):
    train("CartPole-v1", "normalize=true")
    (tmp_path / "policy.onnx").write_text("earlier")
    write = export.export_onnx
    monkeypatch.setattr(export, "export_onnx", lambda model, path, **_: write(model, path, vec_normalize=False))
    assert main(["export", "run", "policy.onnx"]) == 2
    assert "does not act as the agent does" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["earlier"]


def test_a_wrapper_that_cannot_be_built_in_is_named(monkeypatch, tmp_path, capsys):
    options = {"env_wrapper": ["gymnasium.wrappers.ClipReward", {"gymnasium.wrappers.DelayObservation": {"delay": 1}}]}
    monkeypatch.setattr(SavedAgent, "find", lambda _: SavedAgent(tmp_path, "ampo", "CartPole-v1", options, {}, None))
    assert main(["export", "run", "policy.onnx"]) == 2
    assert re.search("DelayObservation.*--keep-wrappers", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("statistics_first", [True, False])
def test_a_plain_saved_model_is_never_run_without_its_statistics(statistics_first, tmp_path, capsys):
    bare = make_vec_env(lambda: gym.make("Pendulum-v1"))
    env = (
        VecFrameStack(VecNormalize(bare, clip_obs=0.5), 2)
        if statistics_first
        else VecNormalize(VecFrameStack(bare, 2), clip_obs=0.5)
    )
    model = AMPO("MlpPolicy", env, n_steps=64, seed=0).learn(256)
    model.save("plain")
    evaluate = ["evaluate", "plain.zip", "--env", "Pendulum-v1", "--episodes", "1", "--seed", "3", "frame_stack=2"]
    assert main(evaluate) == 2 and "--statistics" in capsys.readouterr().err
    normalizer = model.get_vec_normalize_env()
    normalizer.save("vecnormalize.pkl")
    assert main([*evaluate, "normalize=false"]) == 2 and "cannot be false" in capsys.readouterr().err
    normalizer.training = False
    env.seed(3)
    assert main(evaluate) == 0
    assert f"episodes: {evaluate_policy(model, env, 1)[0]:.2f}" in capsys.readouterr().out
    if statistics_first:  # as in a run's folder, whose export is tested above
        return
    (tmp_path / "vecnormalize.pkl").rename("moved.pkl")
    flags = ["--env", "Pendulum-v1", "--statistics", "moved.pkl", "--steps", "20"]
    assert main(["export", "plain.zip", "p.onnx", "frame_stack=2", *flags]) == 0


def test_evaluate_records_each_episode(tmp_path):
    train(f"{ENVS}:Workshop-v0", "env_kwargs={wage: 2}")
    assert main(["evaluate", "run", "--episodes", "2", "--video", "videos"]) == 0
    assert len([video for video in (tmp_path / "videos").glob("*.mp4") if video.stat().st_size]) == 2


def test_a_model_that_does_not_say_how_it_was_trained_gets_the_statistics_beside_it():
    env = VecNormalize(make_vec_env(lambda: gym.make("CartPole-v1")), clip_obs=2.0)
    AMPO("MlpPolicy", env).save("silent", exclude=["_trained_normalized"])
    env.save("vecnormalize.pkl")
    saved = SavedAgent.find(Namespace(model=Path("silent"), env="CartPole-v1", options=[], statistics=None))
    assert saved.make_env(0).clip_obs == 2

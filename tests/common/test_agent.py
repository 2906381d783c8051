"""What all three agents promise as SB3 models."""

import copy
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from tests.support.callbacks import At
from tests.support.envs import Cue, build, every_agent
from tests.support.runs import STATES, weights


@every_agent
def test_the_same_seed_gives_the_same_weights(agent):
    first, again, other = (weights(build(agent, "CartPole-v1", seed=seed).learn(128)) for seed in (1, 1, 2))
    assert th.equal(first, again)
    assert not th.equal(first, other)


@pytest.mark.parametrize(("agent", "options"), [(AMPO, {}), (MDPO, {"mirror_map": "l2"}), (NPGLogLinear, {"oracle": "td"})])
def test_seeding_the_global_generators_changes_nothing(agent, options):
    def disturb(model):
        np.random.seed(42)
        th.manual_seed(42)
        model.predict(np.zeros(2))

    calm, disturbed = (build(agent, Cue(), **options).learn(192, callback) for callback in (None, At(step=disturb)))
    assert th.equal(weights(calm), weights(disturbed))
    samples = [(disturb(calm), calm.predict(np.zeros((40, 2)))[0].tolist())[1] for _ in range(2)]
    assert samples[0] != samples[1]


@every_agent
def test_the_reward_unit_does_not_matter(agent):
    results = []
    for unit in (2.0**-20, 1.0, 2.0**20):
        model = build(agent, gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r, unit=unit: r * unit)).learn(256)
        results.append((model.action_probabilities(STATES), model.policy.predict_values(th.as_tensor(STATES)).detach() / unit))
    assert np.abs(results[1][0] - 0.5).max() > 0.005
    for probabilities, values in results:
        np.testing.assert_allclose(probabilities, results[1][0], atol=1e-3)
        th.testing.assert_close(values, results[1][1], atol=0.01, rtol=0.01)


@every_agent
def test_ent_coef_keeps_the_policy_soft(agent):
    model = build(agent, Cue(), **agent.LITERAL | {"step_size": 1.0, "ent_coef": 1.0, "baseline": True}).learn(1536)
    assert model.action_probabilities(np.ones(2))[2] == pytest.approx(np.e / (np.e + 2), abs=0.05)  # softmax(Q / τ)


@every_agent
def test_stock_callbacks_wrappers_and_the_progress_bar(agent, tmp_path):
    def make():
        return VecFrameStack(VecNormalize(make_vec_env(lambda: gym.make("CartPole-v1"), 3, seed=0)), 2)

    evaluation = EvalCallback(make(), n_eval_episodes=1, eval_freq=40, best_model_save_path=str(tmp_path), verbose=0)
    callbacks = [evaluation, CheckpointCallback(50, str(tmp_path)), StopTrainingOnMaxEpisodes(5)]
    model = build(agent, make(), n_steps=32).learn(10_000, callbacks, progress_bar=True)
    assert model.num_timesteps < 2000
    assert agent.load(tmp_path / "rl_model_150_steps.zip").num_timesteps == 150
    assert (tmp_path / "best_model.zip").exists()


@every_agent
def test_budgets_and_arguments_that_ppo_takes(agent):
    model = build(agent, Cue(), use_sde=False, sde_sample_freq=-1, target_kl=None, step_size="lin_0.1")
    assert model.learn(200 / 3).num_timesteps == 128
    assert model.learn(float("inf"), StopTrainingOnMaxEpisodes(70)).num_timesteps == 70
    assert model.logger.name_to_value["train/step_size"] == 0.1


@every_agent
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_whole_and_shares_nothing(agent, clone, tmp_path):
    options = {"oracle": "td"} if agent is NPGLogLinear else {}
    model = build(agent, "CartPole-v1", learning_rate="geometric:1e-3,1.5", tensorboard_log=str(tmp_path), **options)
    twin, before = clone(model.learn(128)), weights(model)
    twin.learn(128, reset_num_timesteps=False)
    assert th.equal(weights(model), before)
    assert th.equal(weights(model.learn(128, reset_num_timesteps=False)), weights(twin))


@every_agent
def test_set_env_warns_once_if_it_drops_vec_normalize(agent):
    model = build(agent, VecNormalize(make_vec_env(Cue))).learn(64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.set_env(VecNormalize(make_vec_env(Cue)))
        model.set_env(Cue())
        model.learn(64)
    assert sum("VecNormalize" in str(warning.message) for warning in caught) == 1


def test_importing_changes_no_global_setting():
    code = """
import random, sys, gymnasium as gym, numpy as np, stable_baselines3, torch as th
def settings():
    generators = random.getstate(), np.random.get_state()[1].tolist(), th.get_rng_state().tolist()
    return generators, th.get_num_threads(), th.get_default_dtype(), np.geterr(), gym.wrappers.TimeLimit, set(gym.registry)
before = settings()
from sb3_ampo import *
import sb3_ampo.exact, sb3_ampo.export, sb3_ampo.zoo
assert settings() == before and "rl_zoo3" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

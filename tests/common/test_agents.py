"""What all three agents promise: SB3's conventions, step control, logging, and safety against bad numbers."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from tests.support.envs import AGENTS, Cue, Scripted, build
from tests.support.runs import STATES, logged, weights

every_agent = pytest.mark.parametrize("agent", AGENTS)


@every_agent
def test_the_same_seed_gives_the_same_weights(agent):
    first, again, other = (weights(build(agent, "CartPole-v1", seed=seed).learn(300)) for seed in (1, 1, 2))
    assert th.equal(first, again)
    assert not th.equal(first, other)


@every_agent
def test_the_reward_unit_does_not_matter(agent):
    results = []
    for unit in (2.0**-20, 1.0, 2.0**20):
        model = build(agent, gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r, unit=unit: r * unit)).learn(256)
        results.append((model.action_probabilities(STATES), model.policy.predict_values(th.as_tensor(STATES)).detach() / unit))
    assert np.abs(results[1][0] - 0.5).max() > 0.02
    for probabilities, values in results:
        np.testing.assert_allclose(probabilities, results[1][0], atol=1e-3)
        th.testing.assert_close(values, results[1][1], atol=0.01, rtol=0.01)


@every_agent
@pytest.mark.parametrize("n_steps", [1, 65])
@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_degenerate_batches_leave_finite_weights(agent, n_steps, reward):
    options = {} if agent is NPGLogLinear else {"batch_size": 64}
    model = build(agent, Scripted([reward], terminates=True), n_steps=n_steps, **options).learn(3 * n_steps)
    assert weights(model).isfinite().all()
    if reward == 0:
        assert model.action_probabilities(np.zeros(1)).tolist() == [0.5, 0.5]


@every_agent
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["observation", "reward", "final observation"])
def test_bad_numbers_from_the_env_are_named_and_change_nothing(agent, bad, where):
    env = Scripted([1.0, 2.0, 3.0])
    model = build(agent, env).learn(128)
    before = weights(model)
    if where == "reward":
        env.rewards = [1.0, bad, 3.0]
    else:
        env.observe = lambda step: bad if step == (1 if where == "observation" else 3) else step
    with pytest.raises(ValueError, match=where.split()[-1]), np.errstate(invalid="ignore"):
        model.learn(128)
    assert th.equal(weights(model), before)


@every_agent
def test_predict_refuses_bad_observations(agent):
    with pytest.raises(ValueError, match="NaN"):
        build(agent, Cue()).predict(np.array([np.nan, 0]))
    with pytest.raises(ValueError, match="outside the observation space"):
        build(agent, Cue(spaces.Discrete(3, start=1))).predict(0)
    with pytest.raises(ValueError, match="observation alone"):
        build(agent, Cue()).predict(Cue().reset())


@every_agent
def test_a_failed_update_is_undone(agent):
    class Poison(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.model.rollout_buffer.returns[0] = np.nan

    model = build(agent, "CartPole-v1").learn(128)
    before = weights(model)
    with pytest.raises(ValueError, match="update produced NaN"):
        model.learn(64, Poison())
    assert th.equal(weights(model), before)
    assert weights(model.learn(128)).isfinite().all()  # so the optimizer's state is clean too


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_diverging_fit_is_undone(agent):
    model = build(agent, "CartPole-v1", learning_rate=1e20, policy_kwargs={"optimizer_class": th.optim.SGD})
    before = weights(model)
    with pytest.raises(ValueError, match="update produced NaN"):
        model.learn(64)
    assert th.equal(weights(model), before)


@every_agent
def test_a_linear_schedule_ends_at_zero_and_a_zero_step_changes_nothing(agent, tmp_path):
    model = build(agent, "CartPole-v1", step_size="lin_0.5", n_steps=200)
    assert logged(model, tmp_path, 500)["train/step_size"] == pytest.approx([0.3, 0.1, 0.0])
    before = model.action_probabilities(STATES)
    np.testing.assert_array_equal(model.learn(150).action_probabilities(STATES), before)


@every_agent
def test_a_geometric_step_goes_on_across_learn_calls_and_never_overflows(agent, tmp_path):
    model = build(agent, Cue(), step_size="geometric:1,1e3").learn(128)
    steps = logged(model, tmp_path, 64 * 12)["train/step_size"]
    assert steps[:2] == pytest.approx([1e6, 1e9]) and steps[-1] == 1e20
    assert weights(model).isfinite().all()


@pytest.mark.parametrize(("agent", "options"), [(AMPO, {}), (AMPO, {"mirror_map": "l2"}), (MDPO, {}), (NPGLogLinear, {})])
def test_a_divergence_step_moves_about_that_far(agent, options, tmp_path):
    model = build(agent, "CartPole-v1", step_size="divergence:0.005", n_steps=512, **options)
    assert 0.0025 < np.median(logged(model, tmp_path, 5120)["train/divergence"]) < 0.01


@every_agent
def test_the_logged_movement_is_the_real_one(agent, tmp_path):
    model = build(agent, Scripted([0.0], terminates=True))
    model.env.envs[0].env.step = lambda action: (np.zeros(1, np.float32), float(action), True, False, {})
    log, p = logged(model, tmp_path, 64), model.action_probabilities(np.zeros(1))
    assert p[1] > 0.505
    assert log["train/divergence"] == pytest.approx([p @ np.log(2 * p)], abs=1e-6)
    assert log["train/entropy"] == pytest.approx([-p @ np.log(p)], abs=1e-6)
    assert log["train/support_size"] == pytest.approx([2])


@every_agent
def test_ent_coef_keeps_the_policy_soft(agent):
    model = build(agent, Cue(), step_size=1.0, ent_coef=1.0, normalize_advantage=False).learn(2500)
    assert model.action_probabilities(np.ones(2))[2] == pytest.approx(np.e / (np.e + 2), abs=0.04)  # softmax(Q / τ)


@every_agent
def test_tensorboard_gets_every_update(agent, tmp_path):
    build(agent, "CartPole-v1", tensorboard_log=str(tmp_path)).learn(192)
    events = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload()
    keys = ["step_size", "regression_error", "divergence", "entropy", "support_size", "explained_variance", "approx_kl"]
    for key in keys + (["condition_number"] if agent is NPGLogLinear else ["value_loss", "learning_rate", "loss"]):
        assert len(events.Scalars(f"train/{key}")) == 3
    assert events.Scalars("rollout/ep_rew_mean")


@every_agent
def test_callbacks_see_sb3s_locals_and_may_edit_rewards(agent):
    class Shape(BaseCallback):
        def _on_step(self):
            self.names = set(self.locals)
            self.locals["rewards"] *= -1
            self.model.predict(self.locals["new_obs"])
            return True

        def _on_rollout_end(self):
            self.sizes = [len(batch.returns) for batch in self.locals["rollout_buffer"].get(50)]

    callback = Shape()
    model = build(agent, Cue()).learn(640, callback)
    wanted = "dones infos new_obs rewards actions clipped_actions obs_tensor rollout_buffer env self n_steps tb_log_name"
    assert callback.names >= {*wanted.split(), "total_timesteps"}
    assert callback.sizes == [50, 14]
    assert model.action_probabilities(np.ones(2))[2] < 0.2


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
def test_a_stopped_run_goes_on_from_where_the_env_is(agent):
    model = build(agent, Scripted([0.0] * 9), n_steps=4).learn(100, lambda _locals, _: _locals["n_steps"] < 1)
    assert model.learn(4, reset_num_timesteps=False).rollout_buffer.observations.ravel().tolist() == [2, 3, 4, 5]


@every_agent
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step_size": -1}, ValueError, "step_size must be"),
        ({"gamma": 1.5}, ValueError, "gamma"),
        ({"gae_lambda": "high"}, ValueError, "gae_lambda"),
        ({"n_steps": 0}, ValueError, "n_steps"),
        ({"n_steps": 10**12}, ValueError, "the limit is 16 GiB"),
        ({"ent_coef": -1}, ValueError, "ent_coef"),
        ({"learning_rate": "divergence:1"}, ValueError, "learning_rate"),
        ({"state_weighting": "odd"}, ValueError, "visits, discounted"),
        ({"policy": "RnnPolicy"}, ValueError, "policy must be one of"),
        ({"clip_range": 0.2}, TypeError, "step_size"),
        ({"target_kl": 0.2}, TypeError, "divergence"),
        ({"use_sde": True}, TypeError, "n_bins"),
        ({"vf_coef": 0.5}, TypeError, "learning_rate"),
        ({"stepsize": 1}, TypeError, "Did you mean 'step_size'"),
        ({"policy_kwargs": {"log_std_init": 0}}, TypeError, "log_std_init"),
        ({"policy_kwargs": {"n_bins": 3}}, ValueError, "not of policy_kwargs"),
    ],
)
def test_bad_options(agent, options, error, message):
    with pytest.raises(error, match=message):
        build(agent, Cue(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"mirror_map": "softmax"},
        {"action_weighting": "mixture:2"},
        {"batch_size": 0.5},
        {"replay_size": 10**12},
        {"score_decay": 2},
        {"max_grad_norm": 0},
    ],
)
def test_bad_neural_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(AMPO, Cue(), **options)


def test_options_as_typed_equal_the_clean_ones():
    clean = build(AMPO, Cue(), learning_rate=3e-4, n_steps=100, mirror_map="tsallis:1.5", normalize_advantage=False)
    expected = weights(clean.learn(200))
    typed = {"learning_rate": "3e-4", "n_steps": "1e2", "mirror_map": " Tsallis: 1.5", "normalize_advantage": "False"}
    assert th.equal(weights(build(AMPO, Cue(), policy="mlppolicy", **typed).learn(2e2)), expected)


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


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@every_agent
def test_on_a_gpu(agent, tmp_path):
    env = Cue(spaces.Box(0, 255, (36, 36, 1), np.uint8))
    options = {} if agent is NPGLogLinear else {"policy": "CnnPolicy"}
    build(agent, env, device="cuda", **options).learn(1000).save(tmp_path / "model")
    assert agent.load(tmp_path / "model", device="cpu").predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]

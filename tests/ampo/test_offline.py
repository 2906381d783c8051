"""Learning from logs, and the trust that a critic earns after cloning."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.envs import Reach, Thermal
from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.ampo import offline
from sb3_ampo.common import agent
from sb3_ampo.learning.stepping import StepControl
from tests.support.envs import Cue, MaskedBandit, build
from tests.support.log_envs import Counter, counter_logs, logs_of
from tests.support.runs import settings_of, weights


@pytest.mark.parametrize(("kind", "options"), [(AMPO, {}), (AMPO, {"mirror_map": "l2"}), (MDPO, {})])
def test_the_policy_improves_on_random_logs_with_no_env_step(kind, options):
    logs = counter_logs(5000)
    model = build(kind, Counter(), n_steps=256, **options).pretrain(**logs, n_steps=480)
    assert model.action_probabilities(logs["observations"]).mean(0)[2] > 0.5  # from a third
    assert (model.num_timesteps, model.steps.n_learned, model.drive.need.item()) == (0, 0, 0)


def test_rewards_that_are_noise_leave_the_clone_alone():
    logs = counter_logs(2000) | {"rewards": np.random.default_rng(1).normal(size=2000)}
    model = build(AMPO, Counter(), n_steps=256).pretrain(**logs, n_steps=300)
    clone = build(AMPO, Counter()).pretrain(logs["observations"], logs["actions"], n_steps=300)
    np.testing.assert_allclose(*(run.action_probabilities(logs["observations"]) for run in (model, clone)), atol=0.03)


def test_a_new_model_learns_from_sb3s_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "CLONING_STEPS", 480)
    DQN("MlpPolicy", Counter(), buffer_size=5000, learning_starts=5000, seed=0).learn(5000).save_replay_buffer(
        tmp_path / "dqn"
    )
    model = build(AMPO, Counter(), n_steps=256)
    model.load_replay_buffer(tmp_path / "dqn")
    assert model.action_probabilities(counter_logs(50)["observations"]).mean(0)[2] > 0.5


def test_logs_outlast_the_replay_and_are_saved_with_it(tmp_path):
    logs = counter_logs(100) | {"rewards": np.full(100, -7)}
    model = build(AMPO, Counter(), replay_size=64).pretrain(**logs, n_steps=1).pretrain(**logs, n_steps=1).learn(256)
    model.replay.forget(1)
    model.save_replay_buffer(tmp_path / "replay")
    resumed = build(AMPO, Counter())
    resumed.load_replay_buffer(tmp_path / "replay")
    drawn = resumed._experience(settings_of(resumed)).draw(model.rollout_buffer.rollout(), 1000)
    assert resumed.replay.size() == 264 and (drawn.rewards == -7).sum() == 200


def test_logs_are_normalised_by_the_statistics_in_force():
    env, logs = VecNormalize(DummyVecEnv([Counter]), gamma=0.5), counter_logs(100)
    model, returns, total = build(AMPO, env).pretrain(**logs, n_steps=1), [], 0
    for reward, over in zip(logs["rewards"], logs["terminated"] | logs["truncated"], strict=True):
        returns.append(total := 0.5 * total + reward)
        total *= not over
    np.testing.assert_allclose(env.obs_rms.mean, logs["observations"].mean(0), rtol=1e-4)
    assert env.ret_rms.var == pytest.approx(np.var(returns), rel=1e-3)
    drawn = model.learn(128)._experience(settings_of(model)).draw_logs(1000)
    np.testing.assert_allclose(drawn.observations, env.normalize_obs(logs["observations"]), atol=1e-5)
    np.testing.assert_allclose(drawn.rewards, env.normalize_reward(logs["rewards"]), atol=1e-5)


def test_an_interruption_changes_nothing(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(offline, "_improve", interrupt)
    model = build(AMPO, VecNormalize(DummyVecEnv([Counter])))
    before = weights(model)
    with pytest.raises(KeyboardInterrupt):
        model.pretrain(**counter_logs(100), n_steps=5)
    assert th.equal(weights(model), before) and model.env.obs_rms.count < 1
    assert (model.replay.size(), model.steps.trust) == (0, 1)


@pytest.mark.parametrize("masked", [True, False])
def test_logs_with_or_without_masks_serve_an_env_with_masks(masked):
    env, masks = MaskedBandit(), []
    logs = logs_of(env, lambda _: masks.append(env.mask) or int(env.mask.argmax()), 100)
    model = build(AMPO, env).pretrain(**logs, action_masks=masks if masked else None, n_steps=5).learn(128)
    drawn = model._experience(settings_of(model)).draw(model.rollout_buffer.rollout(), 1000)
    np.testing.assert_equal(drawn.legal[-100:, 0].numpy(), masks if masked else True)


def test_logs_get_hindsight_goals_too():
    rng = np.random.default_rng(0)
    logs = logs_of(Reach(), lambda _: rng.uniform(-1, 1, 3), 200) | {"rewards": -np.ones(200)}
    model = build(AMPO, Reach(tol=1e-6), n_sampled_goal=4).pretrain(**logs, n_steps=5)
    assert (model._experience(settings_of(model)).draw_logs(1000).rewards == 0).sum() > 50


def test_evidence_is_the_square_of_a_z_score_less_one():
    steps, predicted = StepControl(), th.tensor([1.0, -1.0] * 8)
    steps.note_cloning()
    for observed in (-predicted, th.zeros(16), th.tensor([1.0, 1.0, -1.0, -1.0] * 4)):
        steps.weigh(predicted, observed, 60)
        assert steps.trust == 0
    steps.weigh(predicted, 3 * predicted + 5, 60)  # 16 equal products have a z-score of 4
    assert steps.trust == pytest.approx((15 / 60) ** 2)


@pytest.mark.parametrize("kind", [AMPO, NPGLogLinear])
def test_a_clone_is_released_as_far_as_the_critic_knows_better(kind):
    observations, actions, trusts = np.repeat(Cue().cues, 3, 0), [0, 1, 2] * 2, []
    for scale in (1.0, 0.0):
        trusts.append(build(kind, Cue(reward_scale=scale)).pretrain(observations, actions, n_steps=50).learn(1024).steps.trust)
    assert trusts == [1, 0]


def test_the_clone_is_the_iterate_too():
    model = build(AMPO, Cue(), settings={"averaging": 0.9}).learn(256)
    assert model.averaging.lead.any() and not model.pretrain(Cue().cues, [0, 1], n_steps=1).averaging.lead.any()


@pytest.mark.parametrize(("low", "high", "size"), [(-1, 1, 0.5), (0, 200, 60), (-1000, 1000, 1), (-np.inf, np.inf, 300)])
def test_a_gaussian_clones_the_mean_and_the_deviation_in_any_unit(low, high, size):
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, (2000, 2))
    means = size * (1 + observations[:, :1] / 2)
    model = build(AMPO, Cue(action_space=spaces.Box(low, high, (1,))))
    model.pretrain(observations, means + rng.normal(0, 0.15 * size, means.shape), n_steps=400)
    assert np.abs(model.predict(observations, deterministic=True)[0] - means).mean() < 0.03 * size
    assert 0.13 * size < (model.predict(observations)[0] - means).std() < 0.2 * size


def test_thermals_logs_give_a_far_better_policy_than_their_controller():
    rng = np.random.default_rng(0)
    logs = logs_of(Thermal(), lambda obs: np.clip(Thermal.controller(obs, 1.5, 0) + rng.normal(0, 0.3, 3), -1, 1), 10_000)
    env = DummyVecEnv([lambda: Monitor(Thermal())])
    env.seed(0)
    assert evaluate_policy(AMPO("MlpPolicy", Thermal(), seed=0).pretrain(**logs), env, 10)[0] > -3.5  # the controller has -10


def test_a_clone_of_the_landers_heuristic_survives_an_ignorant_critic():
    lander = gym.make("LunarLander-v3")
    logs, env = logs_of(lander, lambda obs: heuristic(lander, obs), 10_000), DummyVecEnv([lambda: Monitor(lander)])
    model = AMPO("MlpPolicy", "LunarLander-v3", seed=0).pretrain(logs["observations"], logs["actions"])
    before = weights(model)
    env.seed(0)
    assert evaluate_policy(model.learn(10_000), env, 15)[0] > 170 and not th.equal(weights(model), before)

"""Replay under wrappers whose statistics move."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.learning.memory import without_memory
from sb3_ampo.spaces.vector_envs import BatchedEnv
from tests.support.envs import build

BOX = spaces.Box(0, np.inf, (1,))


class Counting(gym.Env):
    """It shows how many steps it has ever taken, and pays that number. Each env's episodes have a length of their own."""

    observation_space, action_space = BOX, spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.count = length, 0

    def reset(self, *, seed=None, options=None):
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), self.count - 1.0, False, self.count % self.length == 0, {}


MAKERS = [lambda: Counting(5), lambda: Counting(9)]


def keyed():
    space = spaces.Dict(scaled=BOX, plain=BOX)
    return gym.wrappers.TransformObservation(Counting(5), lambda count: {"scaled": count, "plain": count}, space)


class Meddling(BaseCallback):
    def __init__(self, bonus=0.0, last_step=np.inf):
        super().__init__()
        self.bonus, self.last_step = bonus, last_step

    def _on_step(self):
        return self.num_timesteps < self.last_step

    def _on_rollout_end(self):
        self.model.rollout_buffer.rewards += self.bonus


@pytest.mark.parametrize(
    ("agent", "make_env", "options"),
    [
        (AMPO, lambda: DummyVecEnv(MAKERS), {}),
        (MDPO, lambda: BatchedEnv(gym.vector.SyncVectorEnv(MAKERS)), {}),
        (AMPO, lambda: DummyVecEnv(MAKERS), {"policy": "MlpLstmPolicy"}),
        (NPGLogLinear, lambda: DummyVecEnv(MAKERS), {"replay_size": 1000}),
    ],
    ids=["plain", "idle steps", "memory", "npg"],
)
def test_every_replayed_step_is_in_the_latest_units(agent, make_env, options):
    env = VecNormalize(make_env())
    model = build(agent, VecCheckNan(env), n_steps=32, **options).learn(300, Meddling(last_step=240))
    steps = model.replay.everything()
    counts, finals = (env.unnormalize_obs(without_memory(o).numpy()) for o in (steps.observations, steps.final_observations))
    assert len(steps) == 192 and counts.max() > 90
    np.testing.assert_allclose(counts, env.unnormalize_reward(steps.rewards.numpy())[:, None], atol=1e-3)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    np.testing.assert_allclose(finals, counts[steps.cut_short] + 1, atol=0.1)


def normalized(env, wrappers=gym.wrappers):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def counts_and_rewards(steps, env):
    """As the env gave them, if they are in the mean of its members' latest units."""
    observations, returns = env.get_attr("obs_rms"), env.get_attr("return_rms")
    mean, deviation = np.mean([(moments.mean, moments.var**0.5) for moments in observations], 0)
    unit = np.mean([moments.var**0.5 for moments in returns])
    return (steps.observations.numpy() * deviation + mean).ravel(), steps.rewards.numpy() * unit


NORMALIZED = [lambda: normalized(Counting(5)), lambda: normalized(Counting(9))]
# Where all members end at once, Gymnasium 1.2 counts their reset into the statistics before we can read those.
NEVER_TOGETHER = [lambda: Counting(5), lambda: Counting(22)]


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: DummyVecEnv(NORMALIZED),
        lambda: SubprocVecEnv(NORMALIZED, "fork"),
        lambda: BatchedEnv(normalized(gym.vector.SyncVectorEnv(NEVER_TOGETHER), gym.wrappers.vector)),
    ],
    ids=["each env", "each process", "the batch"],
)
def test_gymnasiums_wrappers_are_followed_too(make_env, monkeypatch):
    monkeypatch.setattr("sb3_ampo.learning.rescaling._POOLED_STEPS", np.inf)
    steps = build(AMPO, env := make_env(), n_steps=32).learn(192).replay.everything()
    counts, rewards = counts_and_rewards(steps, env)
    env.close()
    assert counts.max() > 90
    np.testing.assert_allclose([counts, rewards], [counts.round()] * 2, atol=1e-3)


@pytest.mark.parametrize(("count", "shared"), [(0, 1), (10_000, 0.5), (10**6, 0)])
def test_envs_share_their_units_until_each_has_seen_much(count, shared):
    env = DummyVecEnv([lambda: gym.wrappers.NormalizeObservation(Counting(5))] * 2)
    for member, mean in zip(env.envs, (-4, 4), strict=True):
        member.update_running_mean = False
        vars(member.obs_rms).update(mean=np.float32([mean]), count=count)
    model, acted_on = build(AMPO, env, n_steps=8), []
    score = model.policy.scorer()
    model.policy.scorer = lambda: lambda obs: acted_on.append(obs) or score(obs)
    expected = np.arange(8) + (1 - shared) * np.array([[4], [-4]])
    np.testing.assert_allclose(model.learn(16).replay.everything().observations.reshape(2, 8), expected, atol=1e-5)
    np.testing.assert_allclose(np.hstack(acted_on), expected, atol=1e-5)


def test_a_saved_replay_is_converted_to_the_units_of_new_wrappers(tmp_path):
    build(AMPO, DummyVecEnv(NORMALIZED[:1])).learn(192).save_replay_buffer(tmp_path / "replay")
    model = build(AMPO, env := DummyVecEnv(NORMALIZED[:1]))
    model.load_replay_buffer(tmp_path / "replay")
    for column in counts_and_rewards(model.learn(64).replay.everything(), env):
        np.testing.assert_allclose(column, np.r_[:192, :64], atol=1e-3)


def test_observations_that_are_stacked_after_gymnasiums_wrapper_are_left_alone():
    model = build(AMPO, gym.wrappers.FrameStackObservation(normalized(Counting(5)), 2)).learn(64)
    assert th.equal(model.replay.everything().observations, model.rollout_buffer.rollout().observations)


def test_only_the_keys_that_are_scaled_are_converted():
    env = VecNormalize(DummyVecEnv([keyed]), norm_obs_keys=["scaled"], norm_reward=False)
    steps = build(AMPO, env).learn(192).replay.everything()
    raw = env.unnormalize_obs({key: leaf.numpy() for key, leaf in steps.observations.items()})
    for column in (*raw.values(), steps.rewards):
        np.testing.assert_allclose(column.ravel(), np.arange(192), atol=1e-3)


def test_rewards_are_clipped_as_asked_and_a_callback_adds_to_them():
    env = VecNormalize(DummyVecEnv(MAKERS[:1]), clip_reward=0.5)
    rewards = build(AMPO, env).learn(64, Meddling(bonus=1.0)).replay.everything().rewards
    added = rewards - th.as_tensor(env.normalize_reward(np.arange(64.0)))
    assert added[-1] == pytest.approx(1) and rewards[-1] == pytest.approx(1.5) and (added > 0).all()


class Overwriting(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() * 0 + 1

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations * 0 + 1, rewards * 0 + 1, *rest


def test_what_an_unknown_wrapper_has_made_of_them_is_left_alone():
    steps = build(AMPO, Overwriting(VecNormalize(DummyVecEnv(MAKERS)))).learn(256).replay.everything()
    assert (steps.observations == 1).all() and (steps.rewards == 1).all()


def test_rewards_are_converted_through_a_frame_stack():
    env = VecNormalize(DummyVecEnv(MAKERS[:1]))
    steps = build(AMPO, VecFrameStack(env, 2)).learn(192).replay.everything()
    np.testing.assert_allclose(env.unnormalize_reward(steps.rewards.numpy()), np.arange(192), atol=1e-3)


def test_a_nan_in_the_statistics_leaves_the_replay_as_it_was():
    env = VecNormalize(DummyVecEnv(MAKERS[:1]))
    model = build(AMPO, env).learn(128)
    before, env.envs[0].count = model.replay.everything(), np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.learn(64, reset_num_timesteps=False)
    after = model.replay.everything()
    assert th.equal(after.observations, before.observations) and th.equal(after.rewards, before.rewards)


def test_it_does_not_stall_learning():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    assert evaluate_policy(AMPO("MlpPolicy", env, seed=0).learn(10_000), env, 10)[0] > -300

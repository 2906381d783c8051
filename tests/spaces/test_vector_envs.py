"""Gymnasium's vector envs and EnvPool's pools, in every way that they reset."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecNormalize

from sb3_ampo import AMPO, BatchedEnv, NPGLogLinear
from tests.support.callbacks import KeepBuffer
from tests.support.envs import AGENTS, MaskedBandit, Scripted, build

MAKERS = [lambda: Scripted([1, 2, 3], terminates=True), lambda: Scripted([4, 5]), lambda: Scripted([6] * 9)]


class Pool:
    """EnvPool's interface: single-env spaces, resets by id, and an idle step for an env that was not reset."""

    send = recv = None
    all_env_ids = np.arange(3)

    def __init__(self):
        self.env = SyncVectorEnv(MAKERS)
        self.observation_space, self.action_space = self.env.single_observation_space, self.env.single_action_space

    def reset(self, ids=None):
        ids = self.all_env_ids if ids is None else ids
        return self.env.reset(options={"reset_mask": np.isin(self.all_env_ids, ids)} if len(ids) < 3 else None)[0][ids], {
            "env_id": ids
        }

    def step(self, actions):
        return *self.env.step(actions)[:4], {"env_id": self.all_env_ids}


KINDS = {mode.value: lambda mode=mode: SyncVectorEnv(MAKERS, autoreset_mode=mode, copy=False) for mode in AutoresetMode}
KINDS |= {"wrapped": lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(MAKERS)), "pool": Pool}


@pytest.mark.parametrize("agent", [AMPO, NPGLogLinear])
@pytest.mark.parametrize("kind", KINDS)
def test_returns_and_statistics_equal_those_worked_out_on_paper(agent, kind):
    """V(s) = 10 s and γ = λ = 1/2. One env terminates, one meets a time limit twice, and one runs on."""
    linear = {"policy_kwargs": {"net_arch": [], "normalize_observations": False}}
    options = {"features": "linear"} if agent is NPGLogLinear else linear
    model, callback = build(agent, KINDS[kind](), n_steps=4, gamma=0.5, gae_lambda=0.5, **options), KeepBuffer()
    if agent is NPGLogLinear:
        model.policy.value_weights.fill_(50)  # the features are (s/5 − 1, 1)
    else:
        model.policy.critic.head.weight.data[0] = 10
    buffer = model.learn(12, callback).rollout_buffer
    assert buffer.observations[..., 0].T.tolist() == [[0, 1, 2, 0], [0, 1, 0, 1], [0, 1, 2, 3]]
    assert buffer.rewards.T.tolist() == [[1, 2, 3, 1], [4, 5, 4, 5], [6, 6, 6, 6]]
    terminated = [1 + (10 + 7.75) / 4, 2 + (20 + 3) / 4, 3, 1 + 10 / 2]
    truncated = [4 + (10 + 15) / 4, 5 + 20 / 2] * 2
    running = [6 + (10 + 16) / 4, 6 + (20 + 20) / 4, 6 + (30 + 26) / 4, 6 + 40 / 2]
    np.testing.assert_allclose(callback.returns.T, [terminated, truncated, running], rtol=1e-5)
    assert sorted((episode["r"], episode["l"]) for episode in model.ep_info_buffer) == [(6, 3), (9, 2), (9, 2)]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_natively_batched_cartpole_has_no_false_transition(agent, tmp_path):
    env = gym.make_vec("CartPole-v1", 40)
    model = build(agent, env, n_steps=None).learn(2000)
    assert model.env.resets_late
    assert (model.rollout_buffer.rewards == 1).all()
    assert all(episode["r"] == episode["l"] >= 8 for episode in model.ep_info_buffer)
    model.save(tmp_path / "model")
    assert (
        evaluate_policy(loaded := agent.load(tmp_path / "model", gym.make_vec("CartPole-v1", 3)), loaded.get_env(), 3)[0] >= 8
    )


def test_the_adapter_takes_sb3s_wrappers_and_follows_the_seed():
    def rewards():
        return build(AMPO, VecNormalize(BatchedEnv(gym.make_vec("CartPole-v1", 4)))).learn(256).rollout_buffer.rewards

    assert (rewards() > 0).all()
    np.testing.assert_array_equal(rewards(), rewards())


@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper])
def test_the_members_masks_are_found(wrap):
    assert not build(AMPO, wrap(SyncVectorEnv([MaskedBandit] * 2))).learn(128).rollout_buffer.legal.all()


def test_a_vector_wrappers_masks_are_found():
    class Masking(VectorWrapper):
        def action_masks(self):
            return np.tile([False, True], (self.num_envs, 1))

    legal = build(AMPO, Masking(gym.make_vec("CartPole-v1", 2))).learn(128).rollout_buffer.legal
    assert legal.mean((0, 1, 2)).tolist() == [0, 1]


class Levelled(Scripted):
    level = 0

    def __init__(self):
        super().__init__([1])

    def climb(self, by):
        self.level += by
        return self.level


@pytest.mark.parametrize("base", [SyncVectorEnv, AsyncVectorEnv])
def test_single_members_can_be_called_and_changed(base):
    env = BatchedEnv(VectorWrapper(base([Levelled] * 3)))
    assert env.env_method("climb", 2, indices=[0]) == [2]
    env.set_attr("level", 7, indices=2)
    assert env.env_method("climb", by=1, indices=[2, 0]) == [8, 3]
    with pytest.raises(AttributeError, match="absent"):
        env.get_attr("absent")
    assert env.get_attr("level") == [3, 0, 8]
    env.close()


def test_a_natively_batched_env_computes_rewards_for_one_member_but_changes_only_as_a_whole():
    inner = gym.make_vec("CartPole-v1", 2)
    inner.compute_reward = lambda achieved, desired, info: achieved - desired
    inner.set_gravity = lambda value: setattr(inner, "gravity", value)
    env = BatchedEnv(inner)
    np.testing.assert_equal(env.env_method("compute_reward", np.array([5, 7]), np.ones(2), None, indices=[0]), [[4, 6]])
    with pytest.raises(ValueError, match=r"set_gravity.*as a whole"):
        env.env_method("set_gravity", 1, indices=[0])
    assert env.env_method("set_gravity", 2) == [None, None]
    assert env.get_attr("gravity") == [2, 2]
    env.set_options([{"low": 0}, {}])
    with pytest.raises(ValueError, match="same reset options"):
        env.reset()


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_render_tiles_the_members_frames(mode):
    env = BatchedEnv(gym.make_vec("CartPole-v1", 2, mode, render_mode="rgb_array"))
    env.reset()
    np.testing.assert_array_equal(env.render(), np.vstack(env.env.render()))


def test_vec_check_nan_checks_hybrid_actions():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
    env = VecCheckNan(DummyVecEnv([lambda: gym.wrappers.TransformAction(MAKERS[0](), lambda _: 0, space)]), True)
    assert build(AMPO, env).learn(64).num_timesteps == 64
    with pytest.raises(ValueError, match="found nan in actions"):
        env.step(np.fromiter([(1, np.float32([0, np.nan]))], object))


def test_many_envs_get_fewer_passes_in_larger_batches_and_still_some_replay():
    few, many = (AMPO("MlpPolicy", gym.make_vec("CartPole-v1", n_envs)) for n_envs in (8, 256))
    assert (few.n_steps, many.n_steps) == (64, 16)
    assert many.n_epochs < few.n_epochs and 2 <= many.replay_ratio < few.replay_ratio and many.batch_size > few.batch_size

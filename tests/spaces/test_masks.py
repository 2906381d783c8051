"""Masks in the observation and in the info. Those from ``action_masks()`` are in ``test_spaces.py``."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo import AMPO
from tests.support.envs import AGENTS, Cue, MaskedBandit, build

every_agent = pytest.mark.parametrize("agent", AGENTS)


class Elsewhere(gym.Env):
    """``MaskedBandit``, which fails on an illegal action, with no ``action_masks()``."""

    def __init__(self, where):
        self.inner, self.where = MaskedBandit(), where
        self.action_space, self.observation_space = self.inner.action_space, self.inner.observation_space
        if where == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space, action_mask=spaces.Box(0, 1, (6,), np.int8)
            )

    def report(self, observation, over=False):
        mask = self.inner.mask.astype(np.int8) * (not over)  # as in board games, nothing is legal at the end
        if self.where == "observation":
            return {"observation": observation, "action_mask": mask}, {}
        return observation, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return self.report(self.inner.reset(seed=seed)[0])

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.inner.step(action)
        observation, info = self.report(observation, truncated)
        return observation, reward, terminated, truncated, info


@every_agent
def test_a_mask_in_the_observation_holds_in_training_and_in_predict(agent, tmp_path, recwarn):
    env = make_vec_env(lambda: Elsewhere("observation"), 2)
    build(agent, env).learn(256).save(tmp_path / "model")
    model = agent.load(tmp_path / "model")
    assert evaluate_policy(model, env, 20, deterministic=False)[0] > 0
    observation = {"observation": np.zeros(1), "action_mask": np.array([0, 1, 0, 0, 0, 0])}
    assert model.action_probabilities(observation).tolist() == [0, 1, 0, 0, 0, 0]
    assert model.predict(observation, action_masks=np.eye(6)[4])[0] == 4
    assert not [warning for warning in recwarn if "mask" in str(warning.message)]


def test_use_masking_false_ignores_the_observations_mask():
    with pytest.raises(AssertionError, match="illegal action"):
        build(AMPO, Elsewhere("observation")).learn(64, use_masking=False)


def late_resets(make):
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 2))


@every_agent
@pytest.mark.parametrize(
    "vectorise",
    [
        lambda make: make_vec_env(make, 2),
        lambda make: gym.vector.SyncVectorEnv([make] * 2),
        lambda make: gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep"),
        late_resets,
    ],
)
def test_a_mask_in_the_info_holds_across_resets_and_learn_calls(agent, vectorise):
    model = build(agent, vectorise(lambda: Elsewhere("info")), n_steps=16)
    for resets in (True, False, True):
        model.learn(64, use_masking=True, reset_num_timesteps=resets)
    assert not model.rollout_buffer.legal.all()
    with pytest.raises(AssertionError, match="illegal action"), pytest.warns(UserWarning, match="use_masking=True"):
        model.learn(64)


def test_taxis_own_mask():
    model = build(AMPO, "Taxi", n_steps=300).learn(600, use_masking=True)
    assert model.rollout_buffer.rewards.min() == -1  # an illegal pickup or drop-off costs 10


@every_agent
@pytest.mark.parametrize("leaf", [spaces.Box(0, 1, (5,)), spaces.Box(-9, 0, (3,)), spaces.Discrete(4), spaces.MultiBinary(3)])
def test_a_key_that_only_shares_the_name_does_no_harm(agent, leaf):
    env = Cue(spaces.Dict(action_mask=leaf))  # the first cue is all zeros, which would leave nothing legal
    model = build(agent, env).learn(640)
    assert [model.predict(cue, deterministic=True)[0] for cue in env.cues] == [0, 2]


def test_insisting_on_a_mask_of_the_wrong_form_says_what_was_expected():
    with pytest.raises(ValueError, match="expected length 3"):
        build(AMPO, Cue(spaces.Dict(action_mask=spaces.MultiBinary(5)))).learn(64, use_masking=True)
    with pytest.raises(ValueError, match="no legal action"):
        build(AMPO, Cue(spaces.Dict(action_mask=spaces.MultiBinary(3)))).learn(64, use_masking=True)
    for mask in ({"a": [1, 0, 1]}, ([1, 0], [1]), ["yes", "no", "no"]):
        with pytest.raises(ValueError, match=r"flat arrays.*expected length 3"):
            build(AMPO, Cue()).predict(np.zeros(2), action_masks=mask)


def test_a_mask_that_vec_normalize_would_change_is_not_used():
    env = make_vec_env(lambda: Elsewhere("observation"))
    with pytest.raises(ValueError, match="norm_obs_keys"):
        build(AMPO, VecNormalize(env)).learn(64, use_masking=True)
    assert not build(AMPO, VecNormalize(env, norm_obs_keys=["observation"])).learn(64).rollout_buffer.legal.all()

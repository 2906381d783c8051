"""Tuple and Dict spaces, bins for each dimension, and components of very unequal size."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_ampo import AMPO, MDPO, FlattenStructure, NPGLogLinear
from tests.support.envs import Cue, Ends, MaskedBandit, build, build_incurious, every_agent, plain
from tests.support.spaces import NESTED


@every_agent
def test_nested_actions_are_learned_and_come_in_the_spaces_own_form(agent, tmp_path):
    build_incurious(agent, make_vec_env(Ends, 2), gamma=0).learn(2048).save(tmp_path / "model")
    model, env = agent.load(tmp_path / "model"), Ends()
    for cue, answer in zip(env.cues, env.answers, strict=True):
        action = model.predict(cue, deterministic=True)[0]
        assert NESTED.contains(action)
        np.testing.assert_equal(action, answer)
    assert evaluate_policy(model, make_vec_env(Ends, 3), 6) == (1, 0)


def test_nested_actions_pass_through_subprocesses_and_batched_envs():
    subprocesses = make_vec_env(Ends, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    for env in (subprocesses, gym.vector.SyncVectorEnv([Ends] * 2)):
        assert len(build(AMPO, env, n_steps=8).learn(16).ep_info_buffer) == 16
        env.close()


class Throw(gym.Env):
    """The best force depends on the ball, and the best ball on the cue. A mask may rule out a ball."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])
    FORCES = (-2 / 3, 2 / 3, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cue, {}

    def step(self, action):
        force, ball = action
        assert ball != 2
        return self.cue, (ball == self.cue) - abs(force[0] - self.FORCES[ball]), True, False, {}

    def action_masks(self):
        return [True, True, False]


@every_agent
def test_a_continuous_part_follows_its_discrete_part_under_a_mask_of_that_part(agent):
    model = build_incurious(agent, Throw()).learn(2048)
    for cue in (0, 1):
        force, ball = model.predict(cue, deterministic=True, action_masks=[1, 1, 0])[0]
        assert (force[0], ball) == (pytest.approx(Throw.FORCES[cue], abs=0.2), cue)
    with pytest.raises(ValueError, match="expected length 3"):
        model.predict(0, action_masks=[1, 1])


@every_agent
@pytest.mark.parametrize(
    "space",
    [
        NESTED,
        spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Dict(a=spaces.Discrete(3))]),
        spaces.Tuple([spaces.Discrete(3)] * 2),
    ],
)
def test_nested_observations(agent, space, tmp_path):
    env = Ends(space, spaces.Discrete(2))
    build_incurious(agent, env, gamma=0).learn(384).save(tmp_path / "model")
    model = agent.load(tmp_path / "model", env)
    assert [model.predict(cue, deterministic=True)[0] for cue in env.cues] == [0, 1]
    assert evaluate_policy(model, DummyVecEnv([lambda: FlattenStructure(env)]), 4, warn=False) == (1, 0)


@pytest.mark.parametrize(("agent", "n_steps"), [(AMPO, 6000), (NPGLogLinear, 24_000)])
def test_blackjack_just_works(agent, n_steps):
    model = build_incurious(agent, make_vec_env("Blackjack-v1", 8), n_steps=None).learn(n_steps)
    assert model.predict((20, 10, 0), deterministic=True)[0] == 0  # stick
    assert model.predict((10, 10, 0), deterministic=True)[0] == 1
    assert build(agent, "Blackjack-v1").learn(64).predict(make_vec_env("Blackjack-v1", 2).reset())[0].shape == (2,)


@every_agent
def test_bins_for_each_dimension(agent, tmp_path):
    build(agent, Cue(action_space=spaces.Box(-2, 2, (2,))), n_bins=(3, "5")).learn(64).save(tmp_path / "model")
    actions = agent.load(tmp_path / "model").predict(np.zeros((300, 2)))[0]
    assert [np.unique(column).tolist() for column in actions.T] == [[-2, 0, 2], [-2, -1, 0, 1, 2]]
    with pytest.raises(ValueError, match="n_bins has 3 counts; expected one number, or 2"):
        build(agent, Cue(action_space=spaces.Box(-2, 2, (2,))), n_bins=[3, 3, 3])


@pytest.mark.parametrize(("n_bins", "sizes"), [(None, [4, 21, 7]), (5, [4, 5, 5])])
def test_an_integer_box_has_one_choice_for_each_value(n_bins, sizes):
    model = build(
        AMPO, Cue(action_space=spaces.Box(np.array([0, -10, 0]), np.array([3, 10, 10**6]), dtype=int)), n_bins=n_bins
    )
    assert [len(np.unique(column)) for column in model.predict(np.zeros((600, 2)))[0].T] == sizes
    np.testing.assert_allclose(model.action_probabilities(np.zeros(2)), np.repeat(1 / np.array(sizes), sizes))


UNEQUAL = (2, 3, 40, 2, 2, 3, 2, 2)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (AMPO, {"doubly_robust": True}),
        (AMPO, {"mirror_map": "l2"}),
        (MDPO, {"mirror_map": "tsallis:1.5"}),
        (NPGLogLinear, {"features": "linear"}),
    ],
)
def test_packed_components_take_the_step_that_padded_ones_do(agent, options, monkeypatch):
    if agent is not NPGLogLinear:
        options = (
            options
            | plain(agent, score_rate=0.3)
            | {"replay_ratio": 4, "n_epochs": 4}
            | {
                "policy_kwargs": {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"eps": 1e-5}},
                "learning_rate": 0.05,
            }
        )
    monkeypatch.setattr("sb3_ampo.npg.oracles._TOLERANCE", 1e-6)  # rounding decides where a loose solve stops
    monkeypatch.setattr("sb3_ampo.npg.oracles._MAX_ITERATIONS", 300)
    packed = build(agent, MaskedBandit(UNEQUAL), **options)
    monkeypatch.setattr("sb3_ampo.spaces.components._MAX_PADDING", 100)
    padded = build(agent, MaskedBandit(UNEQUAL), **options)
    assert (packed.policy.layout.n_scores, padded.policy.layout.n_scores) == (56, 320)
    if agent is not NPGLogLinear:
        for network in ("score_net", "critic"):
            getattr(packed.policy, network).hidden.load_state_dict(getattr(padded.policy, network).hidden.state_dict())

    for model in (packed, padded):
        model.learn(0).rng = np.random.default_rng(0)
    for _ in range(2):  # the packed model acts, and both learn from its rollout
        packed.collect_rollouts(packed.env, packed._init_callback(None), source := packed.rollout_buffer, 64)
        padded.rollout_buffer.reset()
        for step in range(64):
            legal = padded.policy.layout.legal(th.as_tensor(source.legal[step, 0])).numpy()
            padded.rollout_buffer.add_step(
                source.observations[step], source.actions[step], legal, source.rewards[step], source.episode_starts[step]
            )
        padded.rollout_buffer._cut_off = source._cut_off
        padded.rollout_buffer.close(packed._last_obs, packed._last_episode_starts, None)
        padded.rng.bit_generator.state = packed.rng.bit_generator.state
        packed.train()
        padded.train()
    found, expected = (model.action_probabilities(np.zeros(1), np.ones(56)) for model in (packed, padded))
    assert np.abs(expected - np.repeat(1 / np.array(UNEQUAL), UNEQUAL)).max() > 0.01
    np.testing.assert_allclose(found, expected, atol=5e-4)


@pytest.mark.parametrize("spec", ["entropy", "l2"])
def test_packed_components_are_sampled_by_their_probabilities(spec):
    model = build(AMPO, Cue(action_space=spaces.MultiDiscrete(UNEQUAL)), mirror_map=spec, n_steps=1500, step_size=0)
    model.policy.score_net.head.bias.data.normal_(generator=th.Generator().manual_seed(0))
    expected = model.action_probabilities(np.zeros(2))
    for actions in (model.learn(1).rollout_buffer.actions[:, 0], model.predict(np.zeros((1500, 2)))[0]):
        counts = [np.bincount(column, minlength=size) for column, size in zip(actions.T, UNEQUAL, strict=True)]
        np.testing.assert_allclose(np.concatenate(counts) / 1500, expected, atol=0.05)

"""Hindsight goals, against a plain loop over the env's own rules."""

import io
from collections import Counter
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from benchmarks.envs import Reach
from sb3_ampo import AMPO, MDPO, BatchedEnv
from tests.support.envs import Cue, build
from tests.support.goal_envs import Ladder, StepwiseLadder
from tests.support.runs import settings_of, weights


def late_batch():
    return BatchedEnv(gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Ladder] * 3)))


ENVS = {
    "one": Ladder,
    "stepwise": StepwiseLadder,
    "three": lambda: DummyVecEnv([Ladder] * 3),
    "subprocesses": lambda: SubprocVecEnv([Ladder] * 2, "fork"),
    "batched": lambda: gym.vector.SyncVectorEnv([Ladder] * 3),
    "normalised": lambda: VecNormalize(DummyVecEnv([Ladder] * 3), clip_obs=1e9, clip_reward=1e9),
    "normalised and late": lambda: VecNormalize(late_batch(), clip_obs=1e9, clip_reward=1e9),
}


def replayed(model, n_rows=1000):
    """The rows that an update would replay, in the env's own units."""
    latest = model.rollout_buffer.rollout()
    steps = model._experience(settings_of(model)).draw(latest, n_rows).map(lambda column: column.numpy())
    normalizer, finals = model.get_vec_normalize_env(), np.cumsum(steps.cut_short) - 1

    def row_of(batch, row):
        observation = {key: leaf[row] for key, leaf in batch.items()}
        return {
            key: leaf.round() for key, leaf in (normalizer.unnormalize_obs(observation) if normalizer else observation).items()
        }

    for row in range(len(latest), len(steps)):
        after = (steps.observations, row + 1) if steps.continues[row] else (steps.final_observations, finals[row])
        reward = normalizer.unnormalize_reward(steps.rewards[row]) if normalizer else steps.rewards[row]
        yield row_of(steps.observations, row), steps.choices[row, 0], reward, None if steps.terminated[row] else row_of(*after)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ENVS)
def test_rewards_and_terminations_follow_the_new_goal(kind):
    model, cases = build(AMPO, ENVS[kind](), n_sampled_goal=4, n_steps=16, replay_size=150).learn(240), Counter()
    for observation, action, reward, following in replayed(model):
        (ladder, t), goal = observation["observation"], observation["desired_goal"]
        own, broken = Ladder.own_goal(ladder), Ladder.breaks(ladder, t + 1)
        last = min(2 * own[1], 5 if ladder % 3 == 0 else Ladder.LIMIT)
        ahead = [Ladder.place(ladder, later).tolist() for later in range(int(t) + 1, int(last) + 1)]
        assert goal.tolist() in [own.tolist(), *ahead]
        arrives = ahead[0] == goal.tolist()
        assert reward == pytest.approx(2 * arrives - 0.25 * action - 5 * broken, abs=1e-4)
        assert (following is None) == (arrives or broken)
        if following is not None:
            assert following["observation"].tolist() == [ladder, t + 1]
            assert [following["achieved_goal"].tolist(), following["desired_goal"].tolist()] == [ahead[0], goal.tolist()]
        cases[goal.tolist() == own.tolist(), arrives, broken] += 1
    assert all(cases[case] for case in [(True, True, False), (False, True, False), (False, False, False), (True, False, True)])
    model.env.close()


def test_an_end_that_the_old_goal_caused_is_undone():
    class Beside(Ladder):
        """It ends a rung below the goal, so a step that ended under its own goal does not under what it reached."""

        def compute_terminated(self, achieved, desired, info):
            return bool(desired[1] - achieved[1] == 1)

    model, undone = build(AMPO, Beside(), n_sampled_goal=4).learn(192), 0
    for observation, _, _, following in replayed(model):
        ladder, t = observation["observation"]
        rung = (t + 1) // 2
        assert (following is None) == (observation["desired_goal"][1] - rung == 1 or Ladder.breaks(ladder, t + 1))
        if following is not None and Ladder.own_goal(ladder)[1] - rung == 1:
            undone += following["observation"].tolist() == [ladder, t + 1]
    assert undone > 20


def test_goals_are_uniform_over_the_future_also_across_rollouts():
    class Endless(Ladder):
        place = staticmethod(lambda ladder, t: np.array([ladder, t], np.float32))
        breaks = staticmethod(lambda ladder, t: False)
        LIMIT = 6

    model = build(AMPO, Endless(), n_sampled_goal=4, n_steps=4, batch_size=4).learn(48)
    rows = [row[0] for _ in range(30) for row in replayed(model)]
    goals = [
        row["desired_goal"][1]
        for row in rows
        if row["observation"][1] == 2 and row["desired_goal"][0] == row["observation"][0]
    ]
    assert len(goals) == 30 * 8 * 4
    np.testing.assert_allclose(np.bincount(np.int64(goals)) / len(goals), [0, 0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.05)


def test_a_relabelled_step_keeps_the_probability_that_it_was_taken_with():
    model = build(AMPO, Reach(), n_sampled_goal=2).learn(192)
    kept = model.replay.everything()
    taken = dict(zip(kept.choices[:, 0].tolist(), kept.log_probs.tolist(), strict=True))
    drawn = model._experience(settings_of(model)).draw(model.rollout_buffer.rollout(), 600)
    assert len(drawn) > 600 and drawn.log_probs[64:].tolist() == [taken[choice] for choice in drawn.choices[64:, 0].tolist()]


@pytest.mark.parametrize(("agent", "options"), [(AMPO, {}), (MDPO, {"mirror_map": "l2"})])
def test_a_resumed_run_is_the_same_run(agent, options):
    model, files = build(agent, Ladder(), n_sampled_goal=3, **options).learn(128), (io.BytesIO(), io.BytesIO())
    model.save(files[0])
    model.save_replay_buffer(files[1])
    for file in files:
        file.seek(0)
    resumed = agent.load(files[0], deepcopy(model.env), force_reset=False)
    resumed.load_replay_buffer(files[1])
    assert th.equal(*(weights(run.learn(128, reset_num_timesteps=False)) for run in (model, resumed)))


def test_masks_stay_with_their_steps():
    class Masked(Ladder):
        def action_masks(self):
            return np.arange(3) != self.t % 3

    model = build(AMPO, Masked(), n_sampled_goal=4).learn(128)
    drawn = model._experience(settings_of(model)).draw(model.rollout_buffer.rollout(), 500)
    assert th.equal(drawn.legal[:, 0], th.arange(3) != drawn.observations["observation"][:, 1:] % 3)


@pytest.mark.parametrize("options", [{"continuous": True}, {"discrete_obs_space": True}, {"image_obs_space": True}])
def test_sb3s_goal_env_is_relabelled(options):
    model = build(AMPO, BitFlippingEnv(8, **options), n_sampled_goal=4, n_steps=16).learn(32)
    drawn = model._experience(settings_of(model)).draw(model.rollout_buffer.rollout(), 160)
    assert set(drawn.rewards.tolist()) == {-1, 0} and (drawn.rewards == 0).sum() > 20


def ladder_without(name):
    env = Ladder()
    env.observation_space = spaces.Dict({key: Ladder.box for key in env.observation_space.spaces if key != name})
    return env


@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        (Cue, {}, "achieved_goal and an array desired_goal"),
        (lambda: ladder_without("achieved_goal"), {}, "array achieved_goal;"),
        (lambda: Cue(Ladder.observation_space), {}, "compute_reward"),
        (lambda: VecFrameStack(DummyVecEnv([Ladder]), 2), {}, "VecFrameStack"),
        (Ladder, {"policy": "MultiInputLstmPolicy"}, "LSTM"),
        (Ladder, {"replay_size": 0}, "replay_size"),
    ],
)
def test_what_is_missing_is_named(make_env, options, message):
    with pytest.raises(ValueError, match=message):
        build(AMPO, make_env(), n_sampled_goal=4, **options)


def test_a_replay_without_goals_is_refused(tmp_path):
    build(AMPO, Ladder()).learn(64).save_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match="n_sampled_goal off"):
        build(AMPO, Ladder(), n_sampled_goal=4).load_replay_buffer(tmp_path / "replay")


def test_reach_is_solved_within_10k_steps():
    model, env, successes = AMPO("MultiInputPolicy", Reach(), n_sampled_goal=4, seed=0).learn(9984), Reach(), 0
    for seed in range(30):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            observation, _, _, truncated, info = env.step(model.predict(observation, deterministic=True)[0])
        successes += info["is_success"]
    assert successes >= 27

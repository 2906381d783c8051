"""Evaluation episodes: long ones, endless ones, masks and videos."""

import gymnasium as gym
import numpy as np
import pytest
from moviepy import VideoFileClip

from sb3_ampo import AMPO
from sb3_ampo.cli.evaluate import print_episodes
from sb3_ampo.experiments import evaluation, videos
from sb3_ampo.experiments.evaluation import play

LONG = "tests.support.run_envs:Long-v0"


class Always:
    policy = None

    def __init__(self, action=0):
        self.action, self.calls = action, 0

    def predict(self, observation, state, episode_start, deterministic):
        self.calls += 1
        return np.array([self.action]), None


def played(agent, env, n_episodes=1, greedy=True, video_folder=None, **options):
    return play(agent, env, options, None, n_episodes=n_episodes, seed=0, greedy=greedy, video_folder=video_folder)


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(evaluation, "STEP_LIMIT", 200)
    monkeypatch.setattr(evaluation, "STEP_LIMIT_AFTER_A_CUT", 10)


def test_a_long_episode_is_scored_whole():
    episodes = played(Always(), LONG, env_kwargs={"lengths": [100_000]})
    assert (episodes.returns, episodes.cut) == ([100_000], [False])


@pytest.mark.usefixtures("short_limits")
def test_a_loop_is_cut_and_said_to_be_and_asks_the_agent_little(capsys):
    agent = Always(action=3)  # into the wall
    episodes = played(agent, "CliffWalking-v1", 3)
    assert (episodes.returns, episodes.cut) == ([-200, -10, -10], [True] * 3)
    assert agent.calls == 1
    print_episodes(episodes, greedy=True)
    assert "3 of them did not end and were cut" in capsys.readouterr().out


@pytest.mark.usefixtures("short_limits")
def test_after_a_cut_episodes_like_those_that_ended_still_end():
    episodes = played(Always(), LONG, 4, env_kwargs={"lengths": [50, 999, 70, 999]})
    assert (episodes.returns, episodes.cut) == ([50, 200, 70, 100], [False, True, False, True])


@pytest.mark.usefixtures("short_limits")
def test_the_envs_own_time_limit_is_an_end_however_far():
    episodes = played(Always(), LONG, env_kwargs={"lengths": [999], "max_episode_steps": 300})
    assert (episodes.returns, episodes.cut) == ([300], [False])


def test_an_end_that_a_wrapper_makes_counts_in_the_envs_own_unit(monkeypatch):
    def wrap(env):
        return gym.wrappers.TimeLimit(gym.wrappers.TransformReward(env, lambda reward: -reward), 7)

    zoo = type("Zoo", (), {"get_wrapper_class": lambda options: wrap})  # importing the real one patches Gymnasium
    monkeypatch.setattr("sb3_ampo.experiments.envs.require", lambda *_: zoo)
    episodes = played(Always(), LONG, 2, env_wrapper="wrap", env_kwargs={"lengths": [999]})
    assert (episodes.returns, episodes.cut) == ([7, 7], [False, False])


def test_sampled_actions_are_drawn_anew():
    agent = Always()
    played(agent, LONG, greedy=False, env_kwargs={"lengths": [5]})
    assert agent.calls == 5


def test_evaluation_carries_a_recurrent_state_beside_the_masks():
    class Counter:
        seen, policy = (), None

        def predict(self, observation, state, episode_start, deterministic, action_masks):
            state = 0 if episode_start[0] else state + 1
            self.seen += (state,)
            return action_masks.argmax(1), state

    agent = Counter()
    play(agent, "tests.support.envs:MaskedBandit-v0", {}, None, n_episodes=2, seed=0, greedy=True)
    assert agent.seen == (0, 1, 2, 0, 1, 2)


@pytest.mark.parametrize("place", ["method", "observation", "info"])
def test_masks_come_from_where_training_found_them(place):
    env_id = "tests.support.run_envs:OneLegal-v0"
    model = AMPO("MultiInputPolicy", gym.make(env_id, place=place), n_steps=16, seed=0).learn(16, use_masking=True)
    for greedy in (True, False):
        assert played(model, env_id, 4, greedy, env_kwargs={"place": place}).returns == [5] * 4
    if place != "observation":
        with pytest.raises(ValueError, match="trained with action masks"):
            played(model, env_id, env_kwargs={"place": "nowhere"})


def test_masks_in_the_info_that_training_did_not_use_are_left_out():
    env_id = "tests.support.run_envs:OneLegal-v0"
    model = AMPO("MultiInputPolicy", gym.make(env_id, place="info"), n_steps=16, seed=0).learn(16)
    assert np.mean(played(model, env_id, 4, env_kwargs={"place": "info"}).returns) < 4


def n_frames(path):
    with VideoFileClip(path) as clip:
        return round(clip.duration * clip.fps)


def test_each_episode_gets_a_video_and_none_is_overwritten(tmp_path, monkeypatch):
    played(Always(), LONG, 2, video_folder=tmp_path, env_kwargs={"lengths": [3, 6]})
    monkeypatch.setattr(videos, "MAX_VIDEO_BYTES", 4 * 16 * 16 * 3)
    with pytest.warns(UserWarning, match="first 5 frames"):
        assert played(Always(), LONG, video_folder=tmp_path, env_kwargs={"lengths": [9]}).returns == [9]
    assert {path.stem: n_frames(path) for path in tmp_path.iterdir()} == {
        "evaluation-1-episode-0": 4,
        "evaluation-1-episode-1": 7,
        "evaluation-2-episode-0": 5,
    }


def test_an_env_that_cannot_render_is_named(tmp_path):
    with pytest.raises(ValueError, match="Cue-v0 cannot be recorded"):
        played(Always(), "tests.support.envs:Cue-v0", video_folder=tmp_path / "videos")
    assert not list(tmp_path.iterdir())

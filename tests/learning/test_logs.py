"""Reading logs: from arrays, from Minari and from SB3's replay buffers."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from minari import create_dataset_from_buffers
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.envs import Cue, build
from tests.support.log_envs import Counter, Noted, counter_logs, kept_logs
from tests.support.runs import weights

BOX = spaces.Box(np.float32([0, -5]), np.float32([10, -1]))
SB3 = {"learning_starts": 1000, "seed": 0}
MINARI_NAMES = {"actions": "actions", "rewards": "rewards", "terminations": "terminated", "truncations": "truncated"}
FRUGAL = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


@pytest.mark.filterwarnings("ignore:We recommend you to use a symmetric")
@pytest.mark.parametrize("capacity", [12, 100])
@pytest.mark.parametrize(
    ("peer", "actions", "keyed", "options"),
    [
        (SAC, BOX, False, {}),
        (TD3, BOX, True, {}),
        (DQN, spaces.Discrete(3), False, {}),
        (DQN, spaces.Discrete(3), False, FRUGAL),
    ],
)
def test_sb3s_buffer_gives_the_steps_that_its_envs_took(peer, actions, keyed, options, capacity, tmp_path):
    members = [Noted(Counter(actions, keyed)) for _ in range(2)]
    env = VecNormalize(DummyVecEnv([lambda member=member: member for member in members]), clip_obs=1e9)
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    peer(policy, env, buffer_size=2 * capacity, **SB3, **options).learn(40).save_replay_buffer(tmp_path / "theirs")
    model = build(AMPO, Counter(actions, keyed)).learn(64)
    before = weights(model)
    model.load_replay_buffer(tmp_path / "theirs.pkl")
    assert th.equal(weights(model), before)  # it has learned already, so it is not made a clone

    expected = [step for member in members for step in member.steps[-(capacity - bool(options)) :]]
    assert model.replay.size() == len(expected) and any(step[5] and not step[4] for step in expected)
    for found, (observation, action, reward, following, terminated, truncated) in zip(kept_logs(model), expected, strict=True):
        assert (found[3] is None) == (terminated or (truncated and bool(options)))  # such a buffer keeps no time limits
        for value, wanted in zip(found, (observation, action, reward, following), strict=True):
            if value is not None:
                np.testing.assert_allclose(value, wanted["x"] if isinstance(wanted, dict) else wanted, atol=1e-4)


def test_a_buffer_of_other_spaces_is_refused(tmp_path):
    DQN("MlpPolicy", Counter(), buffer_size=10, **SB3).learn(8).save_replay_buffer(tmp_path / "theirs")
    with pytest.raises(ValueError, match="other spaces"):
        build(AMPO, Counter(spaces.Discrete(4))).load_replay_buffer(tmp_path / "theirs")
    with pytest.raises(ValueError, match="NPGLogLinear only clones"):
        build(NPGLogLinear, Counter()).load_replay_buffer(tmp_path / "theirs")


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_row_leads_on_only_to_its_own_next_observation(shuffled):
    order = np.random.default_rng(0).permutation(60) if shuffled else np.arange(60)
    logs = {name: column[order] for name, column in counter_logs(60).items()}
    model = build(AMPO, Counter()).pretrain(**logs, n_steps=1)
    for row, (observation, action, reward, following) in enumerate(kept_logs(model)):
        assert (*observation, action, reward) == (*logs["observations"][row], logs["actions"][row], logs["rewards"][row])
        assert following is None if logs["terminated"][row] else (following == logs["next_observations"][row]).all()
    assert row == 59 and (model.replay.logs.everything().continues.sum() > 30) != shuffled


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_gives_what_its_arrays_give(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    logs = counter_logs(60)
    ends = np.flatnonzero(logs["terminated"] | logs["truncated"]) + 1
    episodes = [
        EpisodeBuffer(
            observations={"x": np.vstack([logs["observations"][a:b], logs["next_observations"][b - 1]])},
            **{theirs: logs[ours][a:b] for theirs, ours in MINARI_NAMES.items()},
        )
        for a, b in zip([0, *ends], ends, strict=False)
    ]
    env = Counter(keyed=True)
    dataset = create_dataset_from_buffers(
        "counter-v0", episodes, observation_space=env.observation_space, action_space=env.action_space
    )
    arrays = {name: {"x": column[: ends[-1]]} if "obs" in name else column[: ends[-1]] for name, column in logs.items()}
    models = build(AMPO, env).pretrain(dataset, n_steps=5), build(AMPO, env).pretrain(**arrays, n_steps=5)
    assert models[0].replay.size() == ends[-1] and th.equal(*map(weights, models))
    with pytest.raises(ValueError, match="its own rewards"):
        models[0].pretrain(dataset, rewards=logs["rewards"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, np.nan) for name in ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")),
        *((name, "short") for name in ("actions", "rewards", "next_observations", "terminated", "truncated")),
        *((name, 101) for name in ("observations", "actions", "next_observations", "terminated")),
        ("rewards", 1e300),
    ],
)
def test_a_bad_array_is_named_with_its_row_and_nothing_changes(name, value):
    model, logs = build(AMPO, VecNormalize(DummyVecEnv([Counter]))), counter_logs(30)
    before, logs[name] = weights(model), logs[name][:17] if value == "short" else logs[name].astype(float)
    if value != "short":
        logs[name][17] = value
    with pytest.raises(ValueError, match=rf"(?=.*\b{name}\b)(?=.*\b17\b)"):
        model.pretrain(**logs)
    assert th.equal(weights(model), before) and not model.replay.size() and model.env.obs_rms.count < 1


def test_half_of_a_transition_is_refused():
    logs = counter_logs(30)
    with pytest.raises(ValueError, match="need next_observations"):
        build(AMPO, Counter()).pretrain(logs["observations"], logs["actions"], rewards=logs["rewards"])
    with pytest.raises(ValueError, match="NPGLogLinear only clones"):
        build(NPGLogLinear, Counter()).pretrain(**logs)
    with pytest.raises(ValueError, match=r"Row 1 of observations\['a'\]"):
        build(AMPO, Cue(spaces.Dict(a=spaces.Discrete(2)))).pretrain({"a": [0, 0.5]}, [0, 0])

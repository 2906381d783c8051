"""Every agent learns, predicts and reloads on every kind of space, with and without masks."""

from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from tests.support.envs import AGENTS, Cue, MaskedBandit, build, build_incurious, every_agent, plain
from tests.support.maps import BUILT_IN, Softplus
from tests.support.spaces import ACTION_SPACES

OBSERVATION_SPACES = [
    spaces.Discrete(19, start=2),
    spaces.MultiDiscrete([3, 4], start=[-1, 5]),
    spaces.MultiDiscrete([[3, 2], [2, 2]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(-np.inf, np.inf, (3,), np.float64),
    spaces.Box(-1e-4, 1e-4, (2, 2)),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 200, (3,), np.uint8),
    spaces.Box(-5, 5, (2,), np.int16),
    spaces.Box(0, 1, (4, 4, 2), bool),
    spaces.Dict({"board": spaces.Box(0, 1, (8, 8, 2), bool), "turn": spaces.Discrete(2)}),
    spaces.Box(0, 255, (6, 6, 3), np.uint8),
    spaces.Dict(
        {
            "position": spaces.Box(-1, 1, (2,), np.float64),
            "room": spaces.Discrete(4, start=1),
            "keys_held": spaces.MultiBinary(2),
        }
    ),
]


@pytest.mark.parametrize(
    ("agent", "observation_space", "action_space"),
    [*product(AGENTS, [None], ACTION_SPACES), *product([AMPO, NPGLogLinear], OBSERVATION_SPACES, [None])],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_learns_predicts_and_reloads(agent, observation_space, action_space, tmp_path):
    env = Cue(observation_space, action_space)
    model = build_incurious(agent, env, n_steps=128).learn(512 if action_space is None else 1280)
    model.save(tmp_path / "model")
    loaded = agent.load(tmp_path / "model")
    for cue, answer, other in zip(env.cues, env.answers, env.answers[::-1], strict=True):
        action, _ = loaded.predict(cue, deterministic=True)
        assert (action.shape, action.dtype) == (answer.shape, answer.dtype)
        assert (abs(action - answer) <= (0.3 * abs(other - answer) if answer.dtype.kind == "f" else 0)).all()
        np.testing.assert_array_equal(loaded.action_probabilities(cue), model.action_probabilities(cue))
        assert env.action_space.contains(loaded.predict(cue)[0])


@every_agent
def test_probabilities_are_laid_out_like_masks(agent):
    model = build(agent, Cue(action_space=spaces.MultiDiscrete([4, 2])))
    np.testing.assert_allclose(model.action_probabilities(np.zeros((3, 2))), [[0.25] * 4 + [0.5] * 2] * 3)
    np.testing.assert_allclose(model.action_probabilities(np.zeros(2), [1, 0, 0, 1, 0, 1]), [0.5, 0, 0, 0.5, 0, 1])
    binary = build(agent, Cue(action_space=spaces.MultiBinary(2)))
    assert binary.predict(np.zeros(2), action_masks=[False, True, True, False])[0].tolist() == [1, 0]


@every_agent
def test_bins(agent):
    model = build(agent, Cue(action_space=spaces.Box(-2, 2, (1,))), n_bins=5)
    assert np.unique(model.predict(np.zeros((200, 2)))[0]).tolist() == [-2, -1, 0, 1, 2]


@every_agent
@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ({"action_space": spaces.Box(-np.inf, np.inf, (1,))}, {"n_bins": 5}, "unbounded.*TransformAction"),
        ({"action_space": spaces.Tuple([spaces.Text(2)])}, {}, "action space must be"),
        ({"action_space": spaces.Discrete(10**10)}, {}, "the limit is"),
        ({"observation_space": spaces.Tuple([spaces.Text(2)])}, {}, "observation space must be"),
        ({"action_space": spaces.Box(-1, 1, (1,))}, {"n_bins": 1}, "n_bins"),
        ({}, {"n_bins": 5}, "n_bins applies to Box"),
    ],
)
def test_unsupported_spaces(agent, env, options, message):
    cue = Cue()
    vars(cue).update(env)
    with pytest.raises(ValueError, match=message):
        build(agent, cue, **options)


@every_agent
@pytest.mark.parametrize("sizes", [(6,), (5, 3)])
def test_learns_under_masks(agent, sizes):
    env = MaskedBandit(sizes)
    model = build(agent, env, gamma=0.5, **plain(agent, entropy_floor=0.1, divergence=0.05, stray_share=0.002)).learn(2000)
    masks = np.array([env.reset(seed=seed) and env.action_masks() for seed in range(300)])
    probabilities = model.action_probabilities(np.zeros((300, 1)), masks)
    assert (probabilities[~masks] == 0).all()
    for legal, chances in zip(*(np.split(table, env.offsets[1:], axis=1) for table in (masks, probabilities)), strict=True):
        pay = legal * np.arange(legal.shape[1])
        best, at_random, learned = pay.max(1).mean(), (pay.sum(1) / legal.sum(1)).mean(), (pay * chances).sum(1).mean()
        assert best - learned < 0.25 * (best - at_random)
    # A rare mask too: the best action is gone, and the second best must beat the worst.
    mask, runner_up = np.arange(sum(sizes)) >= sizes[0], sizes[0] - 2
    mask[[0, runner_up]] = True
    assert model.action_probabilities(np.zeros(1), mask)[runner_up] > 0.7


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("spec", [*BUILT_IN, Softplus()])
def test_illegal_scores_enter_no_target_or_divergence(agent, spec):
    class NeverFirst(MaskedBandit):
        def observe(self):
            self.mask = np.arange(6) > 0
            return np.zeros(1, np.float32)

    results = []
    for illegal_score in (0.0, 1e6):
        model = build_incurious(agent, NeverFirst(), mirror_map=spec, policy_kwargs={"net_arch": []})
        model.policy.score_net.head.bias.data[0] = illegal_score
        results.append(model.learn(128).action_probabilities(np.zeros(1), np.arange(6) > 0))
    assert results[0][0] == 0 and results[0][5] > 0.2
    np.testing.assert_array_equal(*results)


@every_agent
def test_2000_actions_with_few_legal(agent):
    model = build(agent, MaskedBandit((2000,)), **({"features": "linear"} if agent is AGENTS[2] else {})).learn(192)
    mask = np.isin(np.arange(2000), [3, 1999])
    assert model.action_probabilities(np.zeros(1), mask)[mask].sum() == pytest.approx(1)
    assert set(model.predict(np.zeros((50, 1)), action_masks=mask)[0]) <= {3, 1999}


def test_masks_from_subprocesses():
    env = make_vec_env(MaskedBandit, 2, seed=0, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    for agent in AGENTS:
        assert not build(agent, env).learn(256).rollout_buffer.legal.all()
    env.close()


@every_agent
def test_contribs_maskable_evaluation(agent):
    env = make_vec_env(MaskedBandit, 2, seed=0)
    callback = MaskableEvalCallback(env, eval_freq=50, n_eval_episodes=2, verbose=0)
    model = build(agent, MaskedBandit()).learn(128, callback)
    assert callback.last_mean_reward > 0
    assert evaluate_with_masks(model, env, n_eval_episodes=4, deterministic=False)[0] > 0


@every_agent
@pytest.mark.parametrize(
    ("mask", "message"),
    [([False] * 6, "no legal action"), ([True] * 5, "expected length 6"), ([True] * 12, "expected length 6")],
)
def test_bad_masks(agent, mask, message):
    env = MaskedBandit()
    model = build(agent, env)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(1), action_masks=mask)
    env.action_masks = lambda: mask
    with pytest.raises(ValueError, match=message):
        model.learn(10)


@every_agent
def test_predicting_without_masks_warns_once(agent, tmp_path):
    build(agent, MaskedBandit()).learn(64).save(tmp_path / "model")
    model = agent.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="trained with action masks") as caught:
        model.predict(np.zeros(1))
        model.action_probabilities(np.zeros(1))
    assert len(caught) == 1


@every_agent
def test_use_masking(agent):
    with pytest.raises(ValueError, match="action_masks"):
        build(agent, Cue()).learn(10, use_masking=True)
    with pytest.raises(AssertionError, match="illegal action"):
        build(agent, MaskedBandit()).learn(64, use_masking=False)


@every_agent
def test_a_huge_discrete_observation_is_refused_before_memory_is_taken(agent):
    with pytest.raises(ValueError, match="the limit is"):
        build(agent, Cue(spaces.Discrete(10**9)))

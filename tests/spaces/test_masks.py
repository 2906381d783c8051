"""Masks in the observation and in the info. Those from ``action_masks()`` are in ``test_spaces.py``."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ampo import AMPO, BatchedEnv
from sb3_ampo.export import export_onnx
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.masks import find_masks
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
    assert not model.learn(64).rollout_buffer.legal.all()  # trained with masks, it looks for them unasked


def test_a_model_trained_with_masks_refuses_an_env_without_any():
    model = build(AMPO, MaskedBandit()).learn(64)
    model.set_env(Cue(MaskedBandit.observation_space, spaces.Discrete(6)))
    with pytest.raises(ValueError, match=r"trained with action masks.*use_masking=False"):
        model.learn(64)
    assert model.learn(64, use_masking=False).rollout_buffer.legal is None


def test_taxis_own_mask():
    model = build(AMPO, "Taxi", n_steps=300).learn(600, use_masking=True)
    assert model.rollout_buffer.rewards.min() == -1  # an illegal pickup or drop-off costs 10


@pytest.mark.parametrize(
    "leaf",
    [
        spaces.Box(0, 1, (5,)),
        spaces.Box(0, 1, (6,)),  # as long as a stack of two, in an env that stacks nothing
        spaces.Box(-9, 0, (3,)),
        spaces.Discrete(4),
        spaces.Dict(arm=spaces.MultiBinary(3)),
    ],
)
def test_a_key_that_cannot_be_understood_is_refused_unless_masking_is_off(leaf):
    model = build(AMPO, Cue(spaces.Dict(action_mask=leaf)))
    with pytest.raises(ValueError, match=r"obs\['action_mask.*cannot serve as a mask.*use_masking=False"):
        model.learn(64)
    assert model.learn(64, use_masking=False).rollout_buffer.legal is None


@every_agent
def test_a_mask_that_rules_out_everything_rules_out_nothing(agent):
    env = Cue(spaces.Dict(action_mask=spaces.MultiBinary(3)))  # the first cue is all zeros
    model = build(agent, env).learn(640)
    assert [model.predict(cue, deterministic=True)[0] for cue in env.cues] == [0, 2]


def test_masks_for_an_action_without_bins_are_refused():
    env, layout = make_vec_env(MaskedBandit), SimpleNamespace(continuous=True)
    with pytest.raises(ValueError, match="give n_bins"):
        find_masks(env, layout, None, False)


def test_insisting_on_a_mask_of_the_wrong_form_says_what_was_expected():
    with pytest.raises(ValueError, match="expected length 3"):
        build(AMPO, Cue(spaces.Dict(action_mask=spaces.MultiBinary(5)))).learn(64, use_masking=True)
    with pytest.raises(ValueError, match="for an image"):
        find_masks(
            make_vec_env(lambda: Cue(spaces.Dict(action_mask=spaces.Box(0, 255, (1, 1, 3), np.uint8)))),
            ActionLayout(spaces.Discrete(3), [3], packed=False),
            True,
            False,
        )
    with pytest.raises(ValueError, match="no legal action"):
        build(AMPO, Cue(spaces.Dict(action_mask=spaces.MultiBinary(3)))).learn(64, use_masking=True)
    for mask in ({"a": [1, 0, 1]}, ([1, 0], [1]), ["yes", "no", "no"]):
        with pytest.raises(ValueError, match=r"flat arrays.*expected length 3"):
            build(AMPO, Cue()).predict(np.zeros(2), action_masks=mask)


class Board(gym.Env):
    """Of the first 4 choices, 0 is always legal, 3 never, and one of the others. An illegal action fails."""

    def __init__(self, shape=(4,), action_space=None, dtype=np.int8):
        self.action_space = action_space or spaces.Discrete(4)
        self.observation_space = spaces.Dict(action_mask=spaces.Box(0, 1, shape, dtype))

    def observe(self):
        leaf = self.observation_space["action_mask"]
        self.mask = np.ones(np.prod(leaf.shape), leaf.dtype)
        self.mask[[3, self.np_random.integers(1, 3)]] = 0
        return {"action_mask": self.mask.reshape(leaf.shape)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        choice = action[0] if isinstance(action, tuple) else action
        assert self.mask[choice], "illegal action"
        return self.observe(), float(choice), False, self.np_random.random() < 0.2, {}


def boards(*args, **kwargs):
    return make_vec_env(lambda: Board(*args, **kwargs), 2)


HYBRID = spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (1,))])
WRAPPED = {
    "stack": lambda: VecFrameStack(boards(), 3),
    "square, channels last": lambda: VecFrameStack(boards((2, 2)), 2, "last"),
    "square, channels first": lambda: VecFrameStack(boards((2, 2)), 2, "first"),
    "Gymnasium's stack": lambda: make_vec_env(lambda: gym.wrappers.FrameStackObservation(Board(), 2)),
    "normalised": lambda: VecNormalize(boards(dtype=np.float32)),
    "normalised stack": lambda: VecNormalize(VecFrameStack(boards(), 2)),
    "stack of normalised": lambda: VecFrameStack(VecNormalize(boards(dtype=np.float32)), 2),
    "late resets": lambda: VecNormalize(VecFrameStack(BatchedEnv(late_resets(Board)), 2)),
    "hybrid, short": lambda: boards((4,), HYBRID),
    "hybrid, full length": lambda: boards((11,), HYBRID),
    "hybrid, stacked": lambda: VecFrameStack(boards((4,), HYBRID), 11),
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("use_masking", [None, True])
def test_the_observations_mask_is_obeyed_in_training_and_by_the_saved_model(name, use_masking, tmp_path):
    env = WRAPPED[name]()
    model = build(AMPO, env, n_steps=32)
    evaluate_policy(model, env, 4, deterministic=False)
    model.learn(64, use_masking=use_masking).save(tmp_path / "model")
    legal = model.rollout_buffer.legal[:, :, 0, :4]
    assert legal[..., 0].all()
    assert (legal.sum(-1) == 2).all()
    assert evaluate_policy(AMPO.load(tmp_path / "model"), env, 10, deterministic=False)[0] > 0


def test_a_stack_of_gymnasiums_is_understood_on_a_single_env():
    model = build(AMPO, gym.wrappers.FrameStackObservation(Board(), 2))
    assert model.action_probabilities({"action_mask": np.int8([[1, 1, 0, 0], [0, 0, 1, 0]])}).tolist() == [0, 0, 1, 0]


def test_the_graph_obeys_the_newest_mask_under_vec_normalize(tmp_path):
    env = WRAPPED["normalised stack"]()
    export_onnx(build(AMPO, env).learn(128), tmp_path / "policy.onnx", env)
    masks = np.hstack([np.eye(4)[::-1], np.eye(4)]).astype(np.int8)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], {"action_mask": masks})[0].tolist() == [0, 1, 2, 3]

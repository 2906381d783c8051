"""NPGLogLinear's cost where states or actions are many."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.overrides import TorchFunctionMode

from sb3_ampo import NPGLogLinear
from sb3_ampo.features import JointFeatures
from sb3_ampo.npg.oracles import ORACLES
from tests.support.envs import Cue, MaskedBandit, build


def test_joint_features_do_not_grow_with_the_actions():
    class Rank(JointFeatures):
        def forward(self, observations):
            return th.linspace(0, 1, 50).expand(len(observations), 50).unsqueeze(-1)

    model = build(NPGLogLinear, MaskedBandit((50,)), features=Rank(1), gamma=0.5).learn(1000)
    assert model.policy.theta.shape == (1, 1)
    assert model.policy.theta.item() > 3


@pytest.mark.parametrize("oracle", ORACLES)
def test_one_hot_on_100_000_states_stays_small(oracle):
    env = Cue(spaces.Discrete(100_000))
    model = build(NPGLogLinear, env, oracle=oracle)
    tracemalloc.start()
    model.learn(512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


ITEMS = th.randn(5000, 4, generator=th.Generator().manual_seed(0))


class Catalogue(gym.Env):
    """An item pays its match with the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(len(ITEMS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taste = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.taste, {}

    def step(self, action):
        return self.taste, float(ITEMS[action].numpy() @ self.taste), True, False, {}


class Match(JointFeatures):
    def forward(self, observations):
        return observations[:, None] * ITEMS


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, th.Tensor) else 0)
        return result


@pytest.mark.parametrize("oracle", ORACLES)
def test_no_array_is_square_in_5000_actions(oracle):
    model = build(NPGLogLinear, Catalogue(), features=Match(4), oracle=oracle, n_steps=32)
    tracemalloc.start()
    with LargestTensor() as largest:
        model.learn(64)
    numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert largest.size == 32 * 5000 * 4  # the rollout's features
    assert numpy_peak < 5000**2 / 10
    theta = model.policy.theta[:, 0]
    assert theta.shape == (4,) and theta.min() > 0.7 * theta.max() > 0  # the true w is all ones

"""Moving the statistics of the inputs leaves the networks' outputs as they were."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ampo import AMPO, NPGLogLinear
from sb3_ampo.ampo import AMPOPolicy
from tests.support.envs import Cue, build, every_agent
from tests.support.runs import STATES

VECTOR, GRID = spaces.Box(-9, 9, (3,)), spaces.Box(0, 1, (8, 8, 2), bool)
KEYED = spaces.Dict(a=VECTOR, image=spaces.Box(0, 255, (1, 36, 36), np.uint8), room=spaces.Discrete(3), z=VECTOR)


class Own(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.dense = nn.Linear(3, 4)

    def forward(self, observations):
        return self.dense(observations).tanh()


class Squaring(AMPOPolicy):
    def extract_features(self, obs, *extractor):
        return super().extract_features(obs, *extractor) ** 2


def draw(space, level, rng):
    """A batch whose mean and spread grow with ``level``."""
    if isinstance(space, spaces.Dict):
        return {key: draw(leaf, level, rng) for key, leaf in space.items()}
    shape = (64, *space.shape)
    if space.dtype.kind == "f":
        return th.as_tensor(rng.normal(level, level, shape)).float()
    return th.as_tensor(
        rng.random(shape) < 0.3 * level if space.dtype == bool else rng.integers(1 + level, size=shape).astype(space.dtype)
    )


@pytest.mark.parametrize(
    ("space", "options", "moves"),
    [
        (VECTOR, {}, True),
        (VECTOR, {"policy_kwargs": {"net_arch": [], "share_features_extractor": False}}, True),
        (VECTOR, {"policy": "MlpLstmPolicy"}, True),
        (KEYED, {}, True),
        (KEYED, {"policy": "MultiInputLstmPolicy"}, True),
        (GRID, {}, True),
        (spaces.Box(0, 1, (3, 3, 2), bool), {}, True),
        (spaces.Box(0, 255, (3, 5, 5), np.uint8), {}, True),
        (GRID, {"policy": "CnnPolicy"}, False),
        (VECTOR, {"policy_kwargs": {"features_extractor_class": Own, "normalize_observations": True}}, False),
        (VECTOR, {"policy": Squaring}, False),
    ],
)
@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=["table", "gaussian"])
@th.no_grad()
def test_scores_and_values_stay(space, options, moves, actions):
    policy, rng = build(AMPO, Cue(space, actions), **options).policy, np.random.default_rng(0)
    policy.update_statistics(obs := draw(space, 1, rng))
    for network in (policy.score_net, policy.critic):
        network.head.weight.normal_(std=0.3)
    before, statistics = (policy.scores(obs), policy.predict_values(obs)), copy.deepcopy(policy.encoder.state_dict())
    policy.update_statistics(draw(space, 2, rng))
    assert all(part.std(0).max() > 0.01 for part in before)
    th.testing.assert_close((policy.scores(obs), policy.predict_values(obs)), before, atol=1e-4, rtol=1e-4)
    assert moves == any(not th.equal(value, statistics[name]) for name, value in policy.encoder.state_dict().items())


@every_agent
def test_a_policy_that_an_outside_loop_has_cloned_outlasts_the_first_update(agent):
    model, states = build(agent, "CartPole-v1", step_size=1e-6), th.as_tensor(STATES)
    optimizer = th.optim.Adam(model.policy.parameters(), 0.1 if agent is NPGLogLinear else 5e-3)
    for _ in range(60):
        optimizer.zero_grad()
        (-model.policy.evaluate_actions(states, (states[:, 2] > 0).long())[1].mean()).backward()
        optimizer.step()
    before = model.action_probabilities(STATES)
    assert (before.argmax(1) == (STATES[:, 2] > 0)).mean() > 0.8
    if agent is not NPGLogLinear:
        model.learning_rate = 1e-9
    np.testing.assert_allclose(model.learn(64).action_probabilities(STATES), before, atol=0.01)

"""Reading and editing the rollout buffer."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.callbacks import At
from tests.support.envs import Cue, build, build_incurious, every_agent
from tests.support.runs import weights


@every_agent
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("recompute", [True, False])
def test_rewards_edited_at_a_rollouts_end_count_like_the_envs_own(agent, n_envs, recompute):
    def negate(model):
        buffer, before = model.rollout_buffer, model.rollout_buffer.returns.copy()
        buffer.rewards *= -1
        if recompute:
            buffer.compute_returns_and_advantage(th.zeros(n_envs), model._last_episode_starts)
            np.testing.assert_allclose(buffer.returns, -before, atol=1e-5)

    edited = build(agent, make_vec_env(Cue, n_envs)).learn(192 * n_envs, At(negate))
    negative = build(agent, make_vec_env(lambda: Cue(reward_scale=-1), n_envs)).learn(192 * n_envs)
    assert th.equal(weights(edited), weights(negative))  # later updates replay the earlier rollouts


@pytest.mark.parametrize(
    ("agent", "options"), [(AMPO, {"replay_size": 0}), (NPGLogLinear, {}), (NPGLogLinear, {"oracle": "lstd"})]
)
@pytest.mark.parametrize("column", ["returns", "advantages"])
def test_edited_returns_or_advantages_count(agent, options, column):
    def favour_action_1(model):
        getattr(model.rollout_buffer, column)[:] += 3 * (model.rollout_buffer.actions[..., 0] == 1)

    model = build_incurious(agent, Cue(), **options).learn(640, At(favour_action_1))
    assert model.predict(np.array(Cue().cues), deterministic=True)[0].tolist() == [1, 1]


def test_the_buffers_inherited_methods_work():
    buffer = build(AMPO, Cue(action_space=spaces.Discrete(3, start=-1)), n_steps=2).rollout_buffer
    step = (np.float32([[1, 2]]), np.array([1]), np.ones(1), np.ones(1), th.ones(1, 1), th.zeros(1))
    buffer.extend(*([column] * 2 for column in step))
    samples = buffer.sample(5)
    assert buffer.size() == 2
    assert (samples.observations.tolist(), samples.actions.tolist()) == ([[1, 2]] * 5, [[2]] * 5)


@every_agent
def test_too_many_actions_for_an_update_are_refused_at_once(agent):
    with pytest.raises(ValueError, match="the limit is"):
        build(agent, Cue(action_space=spaces.Discrete(200_000)), n_steps=512)

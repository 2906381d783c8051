"""The rollout buffer and the critic's targets, against numbers worked out on paper."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ampo.returns import reverse_scan
from tests.support.callbacks import KeepBuffer
from tests.support.envs import AGENTS, Scripted, build, every_agent


@pytest.mark.parametrize("length", [1, 2, 37, 64, 65])
def test_the_scan_equals_a_loop(length):
    rng = np.random.default_rng(length)
    terms, carries = rng.normal(size=length), rng.random(length) * (rng.random(length) > 0.05)
    expected = np.zeros(length + 1)
    for t in reversed(range(length)):
        expected[t] = terms[t] + carries[t] * expected[t + 1]
    np.testing.assert_allclose(reverse_scan(th.tensor(terms), th.tensor(carries)), expected[:-1], atol=1e-12)


@every_agent
def test_two_envs_that_end_at_different_times(agent):
    """V(s) = 10 s and γ = λ = 1/2. One env terminates on its third step; the other is truncated on the rollout's last."""
    envs = DummyVecEnv([lambda: Scripted([1, 2, 3], terminates=True), lambda: Scripted([4, 5, 6, 7])])
    linear = {"net_arch": [], "normalize_observations": False}
    options = {"features": "linear"} if agent is AGENTS[2] else {"policy_kwargs": linear}
    model, callback = build(agent, envs, n_steps=4, gamma=0.5, gae_lambda=0.5, **options), KeepBuffer()
    if agent is AGENTS[2]:
        model.policy.value_weights.fill_(50)  # the features are (s/5 − 1, 1)
    else:
        model.policy.critic.head.weight.data[0] = 10
    model.learn(8, callback)
    first = [1 + (10 + 7.75) / 4, 2 + (20 + 3) / 4, 3, 1 + 10 / 2]
    second = [4 + (10 + 15.0625) / 4, 5 + (20 + 20.25) / 4, 6 + (30 + 27) / 4, 7 + 40 / 2]
    np.testing.assert_allclose(callback.returns.T, [first, second], rtol=1e-5)
    np.testing.assert_allclose((callback.returns - callback.advantages).T, [[0, 10, 20, 0], [0, 10, 20, 30]], atol=1e-4)


@every_agent
@pytest.mark.parametrize(("terminates", "expected"), [(False, 10.0), (True, 1.0)])
def test_a_time_limit_bootstraps_unless_the_episode_also_terminated(agent, terminates, expected):
    env = Scripted([1.0] * 5, terminates, observe=float if terminates else lambda _: 0)
    model = build(agent, env, gamma=0.9).learn(3000)
    assert model.policy.predict_values(th.tensor([[4.0 if terminates else 0.0]])).item() == pytest.approx(expected, abs=0.3)


@every_agent
def test_discounted_state_weights_follow_episodes_across_rollouts(agent):
    model = build(agent, Scripted([0] * 5), n_steps=4, gamma=0.5, state_weighting="discounted").learn(8)
    weights = model.rollout_buffer.rollout().state_weights(model.state_weighting, model.gamma)  # steps 4, 0, 1 and 2
    th.testing.assert_close(weights / weights[1], th.tensor([1 / 16, 1, 1 / 2, 1 / 4]))


@every_agent
def test_discounted_state_weights_are_finite_deep_inside_an_episode(agent):
    model = build(
        agent, Scripted([1.0] * 1000, observe=lambda step: step % 5), gamma=0.01, state_weighting="discounted"
    ).learn(256)
    weights = model.rollout_buffer.rollout().state_weights("discounted", 0.01)
    np.testing.assert_allclose(weights[:2], [0.99, 0.0099], rtol=1e-4)
    assert model.policy.predict_values(th.ones(1, 1)).isfinite()

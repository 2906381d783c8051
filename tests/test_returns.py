"""The rollout buffer and the critic's targets, against numbers worked out on paper."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ampo import AMPO, exact
from sb3_ampo.ampo.evaluation import Backup, evaluate
from sb3_ampo.returns import reverse_scan
from tests.support.envs import AGENTS, Scripted, build

every_agent = pytest.mark.parametrize("agent", AGENTS)


class KeepBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.returns, self.advantages = self.model.rollout_buffer.returns.copy(), self.model.rollout_buffer.advantages.copy()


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
    assert model.policy.predict_values(th.tensor([[4.0 if terminates else 0.0]])).item() == pytest.approx(expected, abs=0.15)


def test_retrace_on_replayed_data_equals_its_definition():
    model = build(AMPO, exact.random_mdp(4, 3, seed=0).to_env(7), n_steps=30, step_size=1.0, gamma=0.9).learn(300)
    data = model.replay.stretches[0]
    batch = evaluate(model.policy, data, 0, th.full((30,), 1 / 30), Backup(0.9, 0.8), model.rng)
    with th.no_grad():
        values, outputs = model.policy.critic_from(model.policy.critic_features(th.arange(4)))
    policy = th.as_tensor(model.action_probabilities(np.arange(4)))
    q_values = values[:, None] + outputs[:, 0] - (policy * outputs[:, 0]).sum(1, keepdim=True)
    states, actions, finals = data.observations.tolist(), data.choices[:, 0].tolist(), data.final_observations.tolist()
    expected = [0.0] * 30
    for t in reversed(range(30)):
        if data.continues[t]:
            state, action = states[t + 1], actions[t + 1]
            trace = 0.8 * min(1, policy[state, action] * 3)  # the first rollout's policy was uniform
            expected[t] = data.rewards[t] + 0.9 * (values[state] + trace * (expected[t + 1] - q_values[state, action]))
        else:
            expected[t] = data.rewards[t] + 0.9 * values[finals.pop()]
    assert policy.min() < 0.2
    th.testing.assert_close(batch.returns, th.stack(expected), atol=1e-4, rtol=0)


def test_the_critic_approaches_the_exact_q():
    mdp = exact.random_mdp(4, 2, gamma=0.7, seed=1)
    model = build(AMPO, mdp.to_env(5), gamma=0.7, step_size=0, n_steps=256, learning_rate="lin_3e-3").learn(12_000)
    with th.no_grad():
        values, outputs = model.policy.critic_from(model.policy.critic_features(th.arange(4)))
    q_values = values[:, None] + outputs[:, 0] - outputs.mean(-1)
    np.testing.assert_allclose(q_values, mdp.q_values(np.full((4, 2), 0.5)), atol=0.05)


@every_agent
def test_discounted_state_weights_follow_episodes_across_rollouts(agent):
    model = build(agent, Scripted([0] * 5), n_steps=4, gamma=0.5, state_weighting="discounted").learn(8)
    weights = model._state_weights(model.rollout_buffer.rollout())  # steps 4, 0, 1 and 2
    th.testing.assert_close(weights / weights[1], th.tensor([1 / 16, 1, 1 / 2, 1 / 4]))

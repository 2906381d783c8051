"""The dueling critic and its targets."""

import numpy as np
import torch as th

from sb3_ampo import AMPO, exact
from sb3_ampo.ampo.evaluation import evaluate
from sb3_ampo.learning.heads import policy_at
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import settings_of


def test_rescaling_keeps_the_outputs():
    critic, features = build(AMPO, Cue()).learn(128).policy.critic, th.randn(5, 2)
    before = critic.outputs(features)
    critic.rescale(37.0, th.tensor([5.0, 0, 0, 0]))
    th.testing.assert_close(critic.outputs(features), before)


def q_table(model, n_states):
    """V, and Q at every action."""
    policy = model.policy
    with th.no_grad():
        features = policy.critic_features(th.arange(n_states))
        head = policy_at(policy, policy.scores_from(features))
        values, outputs = policy.critic.action_values(features, head, model.rng)
    return values, values[:, None] + outputs[:, 0] - (head.probabilities * outputs).sum(-1)


def test_retrace_on_replayed_data_equals_its_definition():
    model = build_incurious(AMPO, exact.random_mdp(4, 3, seed=0).to_env(7), n_steps=30, step_size=1.0, replay_size=300).learn(
        30
    )
    data = model.replay.everything()
    s = settings_of(model.learn(270), gamma=0.9, gae_lambda=0.8, ratio_power=1, caution=0)
    batch = evaluate(model.policy, data, th.full((30,), 1 / 30), s, model.rng)
    (values, q_values), policy = q_table(model, 4), th.as_tensor(model.action_probabilities(np.arange(4)))
    states, actions, finals = data.observations.tolist(), data.choices[:, 0].tolist(), data.final_observations.tolist()
    expected = [0.0] * 30
    for t in reversed(range(30)):
        if data.continues[t]:
            state, action = states[t + 1], actions[t + 1]
            trace = 0.8 * min(1, policy[state, action] * 3)  # the first rollout's policy was uniform
            expected[t] = data.rewards[t] + 0.9 * (values[state] + trace * (expected[t + 1] - q_values[state, action]))
        else:
            expected[t] = data.rewards[t] + 0.9 * values[finals.pop()]
    assert policy.min() < 0.3
    th.testing.assert_close(batch.returns, th.stack(expected), atol=1e-4, rtol=0)


def test_the_critic_approaches_the_exact_q():
    mdp = exact.random_mdp(4, 2, gamma=0.7, seed=1)
    model = build(AMPO, mdp.to_env(5), gamma=0.7, step_size=0, n_steps=512, learning_rate="lin_3e-3").learn(8192)
    np.testing.assert_allclose(q_table(model, 4)[1], mdp.q_values(np.full((4, 2), 0.5)), atol=0.07)

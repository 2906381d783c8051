"""Agents on a tabular MDP, whose critic is the truth."""

import numpy as np
import torch as th

from sb3_ampo import AMPO, exact
from sb3_ampo.ampo.critic import ADVANTAGE_GAIN
from tests.support.envs import build


def bandit(rewards):
    return exact.TabularMDP(np.ones((1, len(rewards), 1)), [rewards], 0.0, [1.0])


def make_critic_exact(mdp, monkeypatch, critic_error=0.0):
    """Replace the critic's fit by the true Q of the policy, plus any error."""

    def write_exact_q(policy, *_):
        probabilities = policy.action_probabilities(np.arange(mdp.n_states))
        table = np.column_stack([mdp.values(probabilities), (mdp.q_values(probabilities) + critic_error) / ADVANTAGE_GAIN])
        policy.critic.outputs = lambda one_hot: one_hot @ th.as_tensor(table).float()
        return 0.0

    monkeypatch.setattr("sb3_ampo.ampo.ampo.fit_critic", write_exact_q)


def with_exact_critic(agent, mdp, monkeypatch, critic_error=0.0, episode_steps=1, **options):
    """The paper's update on a table of scores, which plain gradient descent fits to the end."""
    make_critic_exact(mdp, monkeypatch, critic_error)
    sgd = {"net_arch": [], "optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.7}}
    fit = {"n_epochs": 150, "batch_size": 64, "settings": AMPO.LITERAL["settings"] | {"score_rate": 1}}
    return build(agent, mdp.to_env(episode_steps), gamma=mdp.gamma, policy_kwargs=sgd, **AMPO.LITERAL | fit | options)

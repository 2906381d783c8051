"""Episodes that terminate at one step."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.envs.variants import Terminating
from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.deadline import allow_for_deadline, hidden_deadline
from tests.support.envs import Scripted, build_incurious


def ending(rewards, observe=lambda step: 0):
    return Scripted(rewards, terminates=True, truncates=False, observe=observe)


def evaluated(env, **options):
    model = build_incurious(AMPO, env, **options).learn(1024)
    return model, model._evaluate(model.rollout_buffer.rollout(), model._resolve()[0])


@pytest.mark.parametrize(
    ("make_env", "hidden"),
    [
        (lambda: ending([1.0] * 8), True),
        (lambda: ending([1.0] * 8, observe=float), False),
        (lambda: ending([1.0]), False),
        (lambda: Scripted([1.0] * 8, observe=lambda step: 0), False),
        (lambda: "CartPole-v1", False),
    ],
    ids=["no clock", "a clock", "one step", "truncated", "ends at any time"],
)
def test_only_an_end_that_is_fixed_and_unseen_counts(make_env, hidden):
    assert (hidden_deadline(evaluated(make_env())[1]) is not None) == hidden


@pytest.mark.parametrize(("n_early", "hidden"), [(8, True), (9, False)])
def test_earlier_ends_are_no_part_of_it_and_must_be_the_fewer(n_early, hidden):
    batch = evaluated(ending([1.0] * 8))[1]
    terminated = batch.backup.steps.terminated
    at_the_limit = terminated.clone()
    terminated[(~terminated).nonzero()[:n_early]] = True
    found = hidden_deadline(batch)
    assert th.equal(found, at_the_limit) if hidden else found is None


@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
def test_the_targets_are_those_of_a_constant_last_reward_and_keep_their_mean(gae_lambda):
    model, batch = evaluated(ending([1.0] * 8), gamma=0.9, gae_lambda=gae_lambda)
    before, steps = batch.returns.clone(), batch.backup.steps
    bonus = -batch.td_errors[steps.terminated].mean()
    allow_for_deadline(batch)
    steps.rewards += bonus * steps.terminated
    wanted = model._evaluate(steps, model._resolve()[0]).returns
    assert bonus > 1
    th.testing.assert_close(batch.returns, wanted - wanted.mean() + before.mean())


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("observe", [float, lambda step: 0], ids=["a clock", "no clock"])
def test_the_values_are_the_mean_returns_of_what_is_observed(agent, observe):
    model = build_incurious(agent, ending([1.0] * 4, observe), gamma=1, gae_lambda=1, n_steps=256).learn(4096)
    values = model.policy.predict_values(th.tensor([[observe(step)] for step in range(4)])).detach().ravel()
    np.testing.assert_allclose(values, [4, 3, 2, 1] if observe is float else [2.5] * 4, atol=0.2)


def test_a_time_limit_that_is_reported_as_terminated_does_not_stall_learning():
    model = AMPO("MlpPolicy", Terminating("Pendulum-v1"), seed=1).learn(10_000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", seed=0), 10)[0] > -300

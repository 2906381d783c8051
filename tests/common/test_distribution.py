"""A policy's distribution, as imitation and analysis code calls it."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.envs import Cue, Ends, build, every_agent
from tests.support.spaces import ACTION_SPACES, NESTED


@pytest.mark.parametrize("space", [*ACTION_SPACES, NESTED], ids=str)
def test_the_distribution_scores_the_actions_that_it_samples(space):
    policy, obs = (
        build(AMPO, Ends(action_space=space), n_bins=5 if isinstance(space, spaces.Box) else None).policy,
        th.zeros(4000, dtype=th.long),
    )
    policy.score_net.head.bias.data.normal_(generator=th.Generator().manual_seed(0))
    actions, _, log_probs = policy(obs)
    values, evaluated, entropy = policy.evaluate_actions(obs, actions)
    th.testing.assert_close(evaluated, log_probs)
    assert values.shape == (4000, 1)
    assert -evaluated.mean().item() == pytest.approx(entropy[0].item(), abs=0.1)
    from_predict = policy.predict(obs[:3].numpy(), deterministic=True)[0]
    distribution = policy.get_distribution(obs[:3])
    th.testing.assert_close(distribution.log_prob(from_predict), distribution.log_prob(distribution.mode()))
    assert distribution.log_prob(from_predict)[0] >= evaluated.max() - 1e-5


def test_gradients_are_those_of_a_softmax():
    policy = build(AMPO, Cue(action_space=spaces.Discrete(3, start=-1))).policy
    bias = policy.score_net.head.bias
    bias.data[:] = th.tensor([0.3, -1.0, 2.0])
    _, log_prob, entropy = policy.evaluate_actions(th.zeros(1, 2), th.tensor([0.0]))
    expected = th.distributions.Categorical(logits=bias)
    for found, reference in ((log_prob, expected.log_prob(th.tensor(1))), (entropy, expected.entropy())):
        th.testing.assert_close(*(th.autograd.grad(value.sum(), bias, retain_graph=True) for value in (found, reference)))
    th.testing.assert_close(policy.get_distribution(th.zeros(1, 2)).distribution.probs[0], expected.probs)


def test_entropy_has_a_finite_gradient_under_a_sparse_map_and_masks():
    policy = build(AMPO, Cue(), mirror_map="l2").policy
    policy.score_net.head.bias.data[:] = th.tensor([0.0, 0.3, -9.0])
    policy.evaluate_actions(th.zeros(1, 2), th.tensor([1]), [1, 1, 1])[2].sum().backward()
    assert policy.score_net.head.bias.grad.isfinite().all() and policy.score_net.head.bias.grad.any()


def test_a_gaussian_policy_is_a_normal_in_the_envs_units():
    policy = build(AMPO, Cue(action_space=spaces.Box(np.float32([[10], [-40]]), np.float32([[30], [40]])))).policy
    policy.score_net.head.bias.data[:] = th.tensor([0.2, -1.0, 3.0, 0.5])
    (mu, log_sigma), obs = policy.scores(th.zeros(1, 2))[0].detach().T, th.zeros(4000, 2)
    normal = stats.norm(mu.numpy() * [10, 1] + [20, 0], log_sigma.exp().numpy() * [10, 1])
    actions, _, log_probs = policy(obs)
    _, evaluated, entropy = policy.evaluate_actions(obs, actions)
    entries = actions.detach().numpy()[..., 0]
    np.testing.assert_allclose([entries.mean(0), entries.std(0)], [normal.mean(), normal.std()], rtol=0.05)
    np.testing.assert_allclose(th.stack([log_probs, evaluated]).detach(), [normal.logpdf(entries).sum(1)] * 2, atol=1e-4)
    assert entropy[0].item() == pytest.approx(normal.entropy().sum(), abs=1e-4)
    np.testing.assert_allclose(policy.predict(np.zeros(2), deterministic=True)[0][:, 0], normal.mean(), rtol=1e-5)
    first = policy.action_probabilities(np.zeros(2)).reshape(2, -1)[0]
    grid = np.linspace(10, 30, len(first))
    np.testing.assert_allclose(first.cumsum()[:-1], normal.cdf((grid[1:] + grid[:-1])[:, None] / 2)[:, 0], atol=1e-5)


@every_agent
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(-2, 2, (2,))], ids=str)
def test_a_policy_serves_the_imitation_library(agent, space):
    """Its BC descends on ``evaluate_actions``. Its GAIL and AIRL check the policy's class, and learn in short calls."""
    model = build(agent, env := Cue(action_space=space))
    policy, obs, actions = model.policy, th.as_tensor(np.array(env.cues)), th.as_tensor(np.array(env.answers))
    assert isinstance(policy, ActorCriticPolicy) and (policy.observation_space, policy.action_space) == (
        env.observation_space,
        space,
    )
    optimizer, losses = th.optim.Adam(policy.parameters(), 0.1 if agent is NPGLogLinear else 2e-3), []
    for _ in range(30):
        _, log_probs, entropy = policy.evaluate_actions(obs, actions)
        assert log_probs.shape == entropy.shape == (2,)
        losses.append(-log_probs.mean() - 1e-3 * entropy.mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    th.save(policy, file := io.BytesIO())
    file.seek(0)
    assert th.equal(th.load(file, weights_only=False).scores(obs), policy.scores(obs))
    for _ in range(2):
        model.learn(model.n_steps, reset_num_timesteps=False)
    assert policy.evaluate_actions(obs, actions)[1].isfinite().all()

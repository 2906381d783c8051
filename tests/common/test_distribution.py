"""A policy's distribution, as imitation and analysis code calls it."""

import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO
from tests.support.envs import Cue, Ends, build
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

"""MDPO's ascent against the exact mirror-descent step."""

import numpy as np
import pytest
import torch as th

from sb3_ampo import MDPO, exact
from tests.support.exact_critics import with_exact_critic
from tests.support.maps import BUILT_IN


@pytest.mark.parametrize("spec", BUILT_IN)
def test_mdpo_on_a_table_reaches_the_same_step(spec, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.6, seed=0)
    model = with_exact_critic(MDPO, mdp, monkeypatch, learning_rate=0.5, mirror_map=spec, step_size=0.15)
    expected = exact.ampo(mdp, spec, 0.15, 1).policy
    assert np.abs(expected - 1 / 3).max() > 0.01
    np.testing.assert_allclose(model.learn(64).action_probabilities(np.arange(3)), expected, atol=1e-3)


def test_mdpo_follows_the_gradient_of_its_surrogate(monkeypatch):
    """From a uniform policy, one SGD step on ⟨ηQ, π⟩ − KL moves each logit by its weight · π · η · advantage."""
    bandit = exact.TabularMDP(np.ones((1, 3, 1)), [[1.0, 0.5, 0.0]], 0.0, [1.0])
    model = with_exact_critic(MDPO, bandit, monkeypatch, learning_rate=0.1, step_size=3.0)
    model.n_epochs = 1
    moved = model.learn(64).policy.score_net.head.bias.detach()
    th.testing.assert_close(moved, 0.1 / 3 * 3.0 * th.tensor([0.5, 0.0, -0.5]))

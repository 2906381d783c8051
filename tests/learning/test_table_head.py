"""The table head's formulas, against answers worked out by hand."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import special

from sb3_ampo import AMPO
from sb3_ampo.learning.heads import QEstimate, policy_at
from sb3_ampo.learning.heads.exploration import bound_gaps, solve_decay
from tests.support.envs import Cue, build
from tests.support.maps import BUILT_IN
from tests.support.runs import settings_of


def table_of(spec, scores, legal=None):
    policy = build(AMPO, Cue(action_space=spaces.Discrete(scores.shape[-1])), mirror_map=spec).policy
    scores = scores * policy.score_unit
    return policy, policy_at(policy, scores, legal)


@pytest.mark.parametrize("spec", BUILT_IN)
def test_the_solved_decay_holds_the_wanted_entropy_under_any_map(spec):
    generator = th.Generator().manual_seed(0)
    legal = (th.rand(200, 1, 5, generator=generator) < 0.7) | th.eye(5, dtype=th.bool)[0]
    policy, old = table_of(spec, 2 * th.randn(200, 1, 5, generator=generator), legal)

    def share_at(decay):
        probabilities = policy.mirror_map.project((1 - decay) * old.scores, legal)
        return special.entr(probabilities.numpy()).sum() / np.log(legal.sum(-1).numpy()).sum()

    def solved(share):
        return solve_decay(old, lambda decay: (1 - decay) * old.scores, share, 0.2)

    assert solved(share_at(0.07)) == pytest.approx(0.07, abs=0.003)
    assert (solved(share_at(0) - 0.01), solved(share_at(0.2) + 0.01)) == (0, 0.2)


def test_gaps_are_bounded_from_the_best_legal_score():
    _, old = table_of("entropy", th.zeros(1, 1, 4), th.tensor([[[True, True, True, False]]]))
    bounded = bound_gaps(old, th.tensor([[[3.0, 1.0, -20.0, 99.0]]]), 5)
    np.testing.assert_allclose(bounded.ravel(), [-3, -5, -8, 0], atol=1e-5)  # the mean under the policy stays


@pytest.mark.parametrize("spec", ["l2", "tsallis:1.5"])
@pytest.mark.parametrize("step_size", [0.1, 10])
def test_a_certain_policy_at_the_bound_is_its_own_target(spec, step_size):
    s = settings_of(build(AMPO, Cue(), score_decay=0, settings={"stray_share": 1e-4}))
    widest = math.log(2 / 1e-4)
    _, old = table_of(spec, th.tensor([[[1.0, 1 - widest, 1 - widest]]]))
    targets, _ = old.target(QEstimate(th.tensor([[[0.0, -100.0, -200.0]]]), 0.0, 1.0), step_size, s)
    th.testing.assert_close(targets, old.scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_sparse_policy_that_has_become_certain_stays_so(seed):
    env = Cue()
    model = build(AMPO, env, mirror_map="l2", seed=seed).learn(1_024)
    found = [model.learn(64, reset_num_timesteps=False).action_probabilities(np.array(env.cues)) for _ in range(16)]
    assert np.array(found)[:, [0, 1], [0, 2]].min() > 0.85


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [("taken", [0, 1, 0]), ("policy", [0.1, 0.2, 0.7]), ("uniform", [1 / 3] * 3), ("mixture:0.3", [0.17, 0.24, 0.59])],
)
def test_the_regression_distributions(weighting, expected):
    _, old = table_of("entropy", th.tensor([[[0.1, 0.2, 0.7]]]).log())
    s = settings_of(build(AMPO, Cue(), action_weighting=weighting))
    np.testing.assert_allclose(old.regression_weights(th.tensor([[1]]), s).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("spec", BUILT_IN)
def test_the_solved_step_moves_the_policy_by_the_divergence(spec):
    scores, q_values = th.randn(2, 50, 1, 4, generator=th.Generator().manual_seed(0), dtype=th.float64)
    policy, old = table_of(spec, 0.1 * scores)
    new = old.dual + old.step_for(q_values, 1e-5) * q_values
    before, after, h = old.probabilities, policy.project(new), policy.mirror_map.h
    by_definition = (h(after) - h(before) - (old.dual * (after - before)).sum(-1)).mean().item()
    assert old.movement(new)["divergence"] == pytest.approx(by_definition, rel=1e-3)
    assert by_definition == pytest.approx(1e-5, rel=0.05)

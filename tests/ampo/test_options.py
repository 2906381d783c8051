"""The options of AMPO and MDPO."""

import pytest

from sb3_ampo import AMPO
from tests.support.envs import Cue, build


@pytest.mark.parametrize(
    "options",
    [
        {"mirror_map": "softmax"},
        {"action_weighting": "mixture:2"},
        {"batch_size": 0.5},
        {"replay_size": 10**12},
        {"score_decay": 2},
        {"max_grad_norm": 0},
        {"replay_ratio": 0},
        {"settings": {"averaging": 2}},
        {"settings": {"averageing": 0}},
        {"settings": "averaging=0"},
    ],
)
def test_bad_neural_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(AMPO, Cue(), **options)


def test_doubly_robust_targets_refuse_a_regression_on_taken_actions():
    with pytest.raises(ValueError, match=r"doubly_robust.*action_weighting"):
        build(AMPO, Cue(), doubly_robust=True, action_weighting="taken")


def test_assigned_options_that_clash_are_refused_before_any_step():
    model = build(AMPO, Cue(), doubly_robust=True)
    model.action_weighting = "taken"
    with pytest.raises(ValueError, match="doubly_robust"):
        model.learn(64)
    assert model.num_timesteps == 0

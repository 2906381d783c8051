"""The table of tuned numbers."""

import pytest
import torch as th

from sb3_ampo import AMPO
from tests.support.envs import Cue, build
from tests.support.runs import weights


def test_the_defaults_follow_experience_and_not_the_budget():
    whole, pieces = build(AMPO, "CartPole-v1").learn(384), build(AMPO, "CartPole-v1")
    for _ in range(3):
        pieces.learn(128, reset_num_timesteps=False)
    assert th.equal(weights(whole), weights(pieces))


def test_a_pair_covers_half_of_its_remaining_way_in_each_half_life():
    model = build(AMPO, Cue(), settings={"half_life": 64, "entropy_floor": (0.7, 0.1)})
    seen = [model.settings_in_force["entropy_floor"]] + [model.learn(64).settings_in_force["entropy_floor"] for _ in range(2)]
    assert seen == pytest.approx([0.7, 0.4, 0.25])

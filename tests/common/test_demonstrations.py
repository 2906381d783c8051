"""What ``pretrain`` takes, and what it clones."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.envs import Cue, Ends, MaskedBandit, build, every_agent
from tests.support.maps import Softplus
from tests.support.runs import weights


@pytest.mark.parametrize(
    ("agent", "options"), [(AMPO, {}), (AMPO, {"mirror_map": "l2"}), (AMPO, {"mirror_map": Softplus()}), (NPGLogLinear, {})]
)
def test_pretrain_clones_the_demonstrations_frequencies(agent, options):
    model = build(agent, Cue(action_space=spaces.Discrete(3, start=1)), **options)
    observations, actions = np.repeat(Cue().cues, 4, 0), [1, 1, 1, 2, 3, 3, 3, 3]
    assert model.pretrain(observations, actions, n_steps=200) is model
    np.testing.assert_allclose(model.action_probabilities(observations[[0, 4]]), [[0.75, 0.25, 0], [0, 0, 1]], atol=0.04)


def test_pretrain_takes_nested_values_and_masks():
    env = Ends(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]))
    model = build(AMPO, env).pretrain(env.cues, env.answers, n_steps=50)
    np.testing.assert_equal(model.predict(env.cues[1], deterministic=True)[0], env.answers[1])
    masks = np.array([[1, 1, 0, 0, 0, 0]] * 3 + [[1, 1, 1, 0, 0, 0]])
    model = build(AMPO, MaskedBandit()).pretrain(np.zeros((4, 1)), [0, 0, 0, 2], masks, n_steps=100)
    assert model.predict(np.zeros(1), deterministic=True, action_masks=masks[3])[0] == 2  # taken whenever it was legal


@pytest.mark.parametrize(
    ("actions", "masks", "message"),
    [([0], None, "one action for each"), ([0, 3], None, "outside the action space"), ([0, 1], [1, 0, 1], "illegal")],
)
def test_bad_demonstrations_change_nothing(actions, masks, message):
    model = build(AMPO, Cue())
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        model.pretrain(np.ones((2, 2)), actions, masks)
    assert th.equal(weights(model), before)


@every_agent
def test_a_model_cloned_under_masks_counts_as_trained_with_them(agent):
    model = build(agent, Cue()).pretrain(np.ones((2, 2)), [0, 1], [[1, 1, 0], [0, 1, 1]], n_steps=1)
    with pytest.warns(UserWarning, match="trained with action masks"):
        model.predict(np.ones(2))


@every_agent
def test_box_actions_are_cloned_unless_they_lie_far_outside(agent):
    model = build(agent, env := Cue(action_space=spaces.Box(-3, 3, (1,))))
    with pytest.raises(ValueError, match=r"row 1 .* outside the action space"):
        model.pretrain(np.array(env.cues), [[0.0], [60.0]])
    model.pretrain(np.array(env.cues), [[-1.0], [3.2]], n_steps=150)
    np.testing.assert_allclose(model.predict(np.array(env.cues), deterministic=True)[0], [[-1], [3]], atol=0.2)

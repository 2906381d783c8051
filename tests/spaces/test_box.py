"""Box actions as real numbers, and between bins."""

import io
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.arrays import numpy_twin
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.box import BoxLayout
from tests.support.envs import build, build_incurious

INF = np.inf
BOUNDS = [
    # low, high, and the centre and the unit that they should give
    (-1e-3, 1e-3, 0, 1e-3),
    (-1, 1, 0, 1),
    (-100, 100, 0, 1),
    (0, 1, 0.5, 0.5),
    (0, 100, 1, 1),
    (200, 300, 250, 50),
    (-30, -10, -20, 10),
    (0, INF, 1, 1),
    (5, INF, 6, 1),
    (-INF, -2, -3, 1),
    (-INF, INF, 0, 1),
    (3, 3, 3, 1),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_choices_are_actions_about_a_centre_that_the_bounds_clip(dtype):
    low, high, centre, unit = np.array(BOUNDS).T
    space = spaces.Box(low.astype(dtype).reshape(3, 4), high.astype(dtype).reshape(3, 4), dtype=dtype)
    layout, choices = BoxLayout(space, [7] * 12), np.float32([[0], [0.5], [-1], [1e9], [-1e9]]).repeat(12, 1)
    for actions in (layout.to_env(th.as_tensor(choices)).numpy(), numpy_twin(layout).to_env(choices)):
        assert all(map(space.contains, actions))
        np.testing.assert_allclose(actions.reshape(5, 12), (centre + unit * choices).clip(low, high), rtol=1e-6)
    np.testing.assert_allclose(
        layout.to_choices(actions), choices.clip(layout.low.numpy(), layout.high.numpy()), rtol=1e-5, atol=1e-6
    )


class Target(gym.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, low, high, best):
        self.action_space, self.best = spaces.Box(low, high, (1,)), best

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, -abs(float(action[0]) - self.best), True, False, {}


@pytest.mark.parametrize(
    ("low", "high", "best", "within"),
    [
        (-1e-3, 1e-3, 6e-4, 2e-4),
        (-100, 100, 0.8, 0.3),
        (-100, 100, 8, 2.5),
        (200, 300, 220, 10),
        (0, INF, 2.5, 0.5),
        (-INF, INF, -1.5, 0.5),
    ],
)
def test_the_best_action_is_found_under_any_bounds(low, high, best, within):
    build_incurious(AMPO, Target(low, high, best)).learn(1536 if best == 8 else 768).save(file := io.BytesIO())
    model = AMPO.load(file, Target(low, high, best))
    assert model.predict(0, deterministic=True)[0].item() == pytest.approx(best, abs=within)
    assert model.action_probabilities(0).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("agent", "options", "head"),
    [
        (AMPO, {}, "gaussian"),
        (MDPO, {}, "gaussian"),
        (AMPO, {"mirror_map": "l2"}, "interpolated"),
        (AMPO, {"policy_kwargs": {"critic": "dueling"}}, "interpolated"),
        (AMPO, {"n_bins": 7}, "table"),
        (NPGLogLinear, {}, "table"),
    ],
)
def test_which_head_a_box_gets(agent, options, head):
    assert build(agent, Target(-1, 1, 0), **options).policy.architecture.head == head


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([0, 0.1, 0.6, 0.3, 0], 0.2), ([0, 0.5, 0.1, 0, 0.4], -5 / 6), ([0.6, 0.4, 0, 0, 0], -2), ([0, 0, 0, 0.45, 0.55], 2)],
)
@pytest.mark.parametrize("n_others", [0, 8], ids=["padded", "packed"])
def test_the_greedy_action_is_the_mean_of_the_best_bin_and_its_neighbours(probabilities, expected, n_others):
    space = spaces.Tuple([spaces.MultiDiscrete([40] + [2] * n_others), spaces.Box(-2, 2, (1,))])
    layout = ActionLayout(space, [40, *[2] * n_others, 5], packed=bool(n_others), interpolated=True)
    flat = th.tensor([[0.0, 0.6, 0.4] + [0.0] * 37 + [1.0, 0.0] * n_others + probabilities])
    table = flat[:, layout.mask_columns] * layout.real
    discrete, force = layout.between_bins(layout.pick(lambda part: part.argmax(-1), table), table)
    assert (discrete[0, 0], force.item()) == (1, pytest.approx(expected))


def test_an_interpolated_policy_samples_bins_and_is_greedy_between_them():
    model = build(AMPO, Target(-1, 1, 0), policy_kwargs={"critic": "dueling"})
    bias = model.policy.score_net.head.bias.data
    grid = np.linspace(-1, 1, len(bias))
    bias[:] = th.tensor([-50.0] * (len(bias) - 3) + [0, math.log(3), -50])
    np.testing.assert_allclose(np.unique(model.predict(np.zeros(99, int))[0]), grid[-3:-1], atol=1e-6)
    assert model.predict(0, deterministic=True)[0].item() == pytest.approx(grid[-3:-1] @ [0.25, 0.75])

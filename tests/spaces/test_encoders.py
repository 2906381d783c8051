"""What the networks are shown of an observation."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO
from sb3_ampo.arrays import numpy_twin
from sb3_ampo.spaces.encoders import PairEncoder, StandardisingEncoder
from tests.support.envs import Cue, build, build_incurious


def pairs_in(grid):
    """Every (offset, channel, channel) that a grid with its channels last shows, by looking at each two lit cells."""
    found = set()
    for (row, column, channel), (other_row, other_column, other) in product(np.argwhere(grid).tolist(), repeat=2):
        offset = (row - other_row, column - other_column)
        if max(map(abs, offset)) <= 2 and offset >= (0, 0):
            found.add((offset, channel, other))
    return found


@pytest.mark.parametrize("convert", [np.asarray, th.as_tensor])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(10, 10, 4), (8, 11, 3), (9, 8, 1)])
def test_the_flags_are_those_of_a_search_over_all_two_cells(shape, channels_last, convert):
    grids = np.random.default_rng(0).random((40, *shape)) < 0.05
    given = grids if channels_last else grids.transpose(0, 3, 1, 2)
    offsets = [offset for offset in product(range(-2, 3), repeat=2) if offset >= (0, 0)]
    names = list(product(offsets, range(shape[2]), range(shape[2])))
    outputs = np.asarray(PairEncoder(given.shape[1:]).cells(convert(given)))
    assert np.array_equal(outputs[:, : -len(names)], given.reshape(40, -1))
    for grid, flags in zip(grids, outputs[:, -len(names) :], strict=True):
        assert {names[index] for index in np.flatnonzero(flags)} == pairs_in(grid)


class Chase(Cue):
    """Say on which side of a hunter its prey is. Training shows them in the upper rows only."""

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (12, 12, 2), bool), spaces.Discrete(2))

    @staticmethod
    def scene(row, column, side):
        grid = np.zeros((12, 12, 2), bool)
        grid[row, column, 0] = grid[row, column + 2 * side - 1, 1] = True
        return grid

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, column, self.side = self.np_random.integers([0, 1, 0], [6, 11, 2])
        return self.scene(row, column, self.side), {}

    def step(self, action):
        return self.scene(0, 1, 0), float(action == self.side), True, False, {}


def test_what_is_learned_in_one_part_of_a_grid_holds_in_another():
    model = build_incurious(AMPO, Chase()).learn(1280)
    places = list(product(range(6, 12), range(1, 11), range(2)))
    actions, _ = model.predict(np.array([Chase.scene(*place) for place in places]), deterministic=True)
    assert np.mean(actions == [side for *_, side in places]) > 0.9


@pytest.mark.parametrize(
    ("shape", "options", "paired"),
    [
        ((8, 8, 12), {}, True),
        ((8, 8, 13), {}, False),
        ((7, 7, 3), {}, False),
        ((8, 8, 3), {"policy": "CnnPolicy"}, False),
        ((8, 8, 3), {"policy": "MlpLstmPolicy"}, False),
        ((8, 8, 3), {"policy_kwargs": {"normalize_observations": False}}, False),
    ],
)
def test_which_grids_get_the_flags(shape, options, paired):
    env = Cue(spaces.Box(0, 1, shape, bool))
    encoded = build(AMPO, env, **options).policy.encoder(th.as_tensor(np.array(env.cues)))
    assert encoded.shape[1:] == ((np.prod(shape) + 13 * shape[2] ** 2,) if paired else shape)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (8, 8, 2), np.uint8), spaces.Box(0, 1, (8, 8, 2), int), spaces.MultiBinary((8, 8, 2))]
)
def test_integers_from_0_to_1_are_read_as_a_boolean_grid(space):
    grids, seen = th.rand(64, 8, 8, 2, generator=th.Generator().manual_seed(0)) < th.tensor([0.02, 0.6]), []
    for each in (space, spaces.Box(0, 1, space.shape, bool)):
        policy, batch = build(AMPO, Cue(each)).policy, th.as_tensor(grids.numpy().astype(each.dtype))
        for _ in range(2):
            policy.update_statistics(batch)
        seen.append(policy.encoder(batch))
    th.testing.assert_close(*seen)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2), (2, 1, 1, 2)])
def test_the_axes_of_an_observation_make_no_difference_to_a_perceptron(policy, shape):
    weights = []
    for each in ((4,), shape):
        env = gym.wrappers.ReshapeObservation(gym.make("CartPole-v1"), each)
        weights.append(build(AMPO, env, policy=policy).learn(192).policy.score_net.head.weight)
    assert weights[0].any()
    th.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (1, 1, 3), bool), spaces.Box(0, 1, (3,), np.int8), spaces.MultiBinary(3)])
@pytest.mark.parametrize("normalize", [True, False])
def test_only_the_often_lit_flags_are_centred(space, normalize):
    policy = build(AMPO, Cue(space), policy_kwargs={"normalize_observations": normalize}).policy
    seen = (th.arange(10)[:, None] < th.tensor([2, 4, 8])).reshape(10, *space.shape)
    policy.update_statistics(th.as_tensor(seen.numpy().astype(space.dtype)))
    th.testing.assert_close(policy.encoder(seen), seen.float() - th.tensor([0, 0.3, 0.8]) * normalize)


@pytest.mark.parametrize("normalize", [True, False])
def test_so_are_the_common_values_of_a_multidiscrete(normalize):
    policy = build(
        AMPO, Cue(spaces.MultiDiscrete([2, 3], start=[5, -1])), policy_kwargs={"normalize_observations": normalize}
    ).policy
    policy.update_statistics(seen := th.tensor([[5, -1]] * 4 + [[5, 0]] * 4 + [[6, 1]] * 2))
    expected = th.tensor([0, 1, 0, 0, 1]) - th.tensor([0.8, 0, 0.3, 0.3, 0]) * normalize
    th.testing.assert_close(policy.encoder(seen)[-1], expected)
    np.testing.assert_allclose(numpy_twin(policy.encoder).forward(seen.numpy())[-1], expected, atol=1e-6)


def test_a_ball_is_caught_on_a_board_that_is_mostly_empty():
    model = AMPO("MlpPolicy", gym.make("benchmarks.envs:BoardCatch-v0"), seed=0, device="cpu").learn(10_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > -0.2


@pytest.mark.parametrize("policy", ["CnnPolicy", "MlpPolicy"])
def test_a_small_grid_of_codes_is_read_as_categories(policy):
    """Divided by 255, codes 4 and 5 in one cell would be all but the same input."""
    env = Cue(spaces.Box(0, 255, (7, 7, 3), np.uint8))
    env.cues = [np.ones((7, 7, 3), np.uint8) for _ in range(2)]
    env.cues[0][3, 3, 0], env.cues[1][3, 3, 0] = 4, 5
    model = build_incurious(AMPO, env, policy=policy).learn(640)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


def test_normalisation_can_be_chosen_for_each_key():
    space = spaces.Dict(ids=spaces.Box(0, 9, (1,), int), speed=spaces.Box(0, 50, (1,)))
    policy = build(AMPO, env := Cue(space), policy_kwargs={"normalize_observations": {"ids": False}}).learn(64).policy
    encoded = policy.encoder(policy.obs_to_tensor(env.cues[1])[0])
    assert (encoded["ids"].item(), encoded["speed"].item()) == (9, pytest.approx(1, abs=0.3))
    with pytest.raises(ValueError, match="Did you mean 'ids'"):
        build(AMPO, env, policy_kwargs={"normalize_observations": {"id": False}})


@pytest.mark.parametrize("convert", [np.asarray, th.as_tensor])
def test_different_large_inputs_stay_different_and_small(convert):
    encoder, seen = StandardisingEncoder((1,)), th.zeros(1000, 1)
    seen[:2, 0] = th.tensor([1.0, 2.0])
    encoder.adapt(seen)
    values = np.float32([-1e30, -50, -2, -1, 0, 1, 2, 3, 50, 51, 1e6, 1e30])[:, None]
    outputs = np.asarray((numpy_twin(encoder) if convert is np.asarray else encoder).forward(convert(values))).ravel()
    assert np.diff(outputs).min() > 0.01 and np.abs(outputs).max() < 100


def test_ordinary_inputs_are_standardised():
    encoder, seen = (
        StandardisingEncoder((2,)),
        th.randn(900, 2, generator=th.Generator().manual_seed(0)) * th.tensor([1e-3, 50]) + 1,
    )
    for batch in seen.split(300):
        encoder.adapt(batch)
    centred = seen.double() - seen.double().mean(0)
    deviation = centred.std(0, correction=0).maximum(((centred**4).mean(0) / 3) ** 0.25)
    th.testing.assert_close(encoder(seen).double(), centred / deviation, atol=1e-3, rtol=5e-3)

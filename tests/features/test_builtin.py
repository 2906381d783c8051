"""The built-in features."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.features import make_features
from sb3_ampo.features.base import Active


def test_zoom_follows_the_observations_up_to_a_limit_unless_the_bounds_are_placeholders():
    space, first = spaces.Box(-10, 10, (3,)), th.tensor([1.0, 0.3, 0.01])
    observations = th.stack([first, -first, 0 * first]) * 1.5**0.5  # their deviations are `first`
    plain, zoomed = make_features("rff:4", space), make_features("zoomed_rff:4", space)
    assert zoomed.adapt(observations) and not plain.adapt(observations)
    th.testing.assert_close(zoomed.inputs(first)[0], th.tensor([1 / 3, 5 * 0.3 / 10, 1 / 12]))


@pytest.mark.parametrize("spec", ["linear", "zoomed_rff:256", "fourier:3", "tiles:16,16"])
def test_the_values_of_a_rare_unbounded_signal_get_different_features(spec):
    th.manual_seed(0)
    features, codes = make_features(spec, spaces.Box(0, np.inf, (1,))), th.tensor([[0.0], [1.0], [2.0], [50.0]])
    features.adapt(th.cat([codes, th.zeros(296, 1)]))
    found = features(codes)
    assert th.pdist(found.indices.float() if isinstance(found, Active) else found).min() > 0.02


def test_an_outlier_in_the_first_batch_leaves_the_scale_usable():
    features, batch = (
        make_features("linear", spaces.Box(-np.inf, np.inf, (1,))),
        th.randn(512, 1, generator=th.Generator().manual_seed(0)),
    )
    batch[7] = 1e30
    features.adapt(batch)
    scaled = features.inputs(batch)
    assert 0.15 < scaled[8:].std() < 0.4 and scaled[7] < 100


def test_fourier_and_tiles_by_hand():
    space, x = spaces.Box(0, 4, (1,)), th.tensor([[1.0], [4.0]])
    waves = th.cos(th.pi * x / 4 * th.arange(3)) * th.tensor([1, 1, 0.5])
    th.testing.assert_close(make_features("fourier:2", space)(x), waves / 1.5)
    assert make_features("tiles:2,2", space)(x).indices.tolist() == [[0, 4], [2, 5]]


@pytest.mark.parametrize("spec", ["one_hot", "linear", "fourier:2", "rff:16", "tiles:3,4"])
def test_features_agree_between_numpy_and_torch(spec):
    space = spaces.Dict({"a": spaces.Discrete(4, start=-2), "b": spaces.MultiDiscrete([3, 2])}, seed=0)
    samples = [space.sample() for _ in range(20)]
    batch, features = {key: np.array([sample[key] for sample in samples]) for key in space}, make_features(spec, space)
    expected, found = features({key: th.as_tensor(leaf) for key, leaf in batch.items()}), numpy_twin(features).forward(batch)
    if isinstance(expected, Active):
        expected, found = expected.indices, found.indices
    np.testing.assert_allclose(found, expected, atol=1e-5)

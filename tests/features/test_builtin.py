"""The built-in features."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.features import make_features
from sb3_ampo.features.base import Active


def test_zoom_follows_the_observations_up_to_a_limit():
    space, observations = spaces.Box(-10, 10, (2,)), th.tensor([[1.0, 0.01], [-1.0, -0.01]])
    plain, zoomed = make_features("rff:4", space), make_features("zoomed_rff:4", space)
    assert zoomed.adapt(observations) and not plain.adapt(observations)
    th.testing.assert_close(zoomed.inputs(observations)[0], th.tensor([1 / 3, 5 * 0.01 / 10]))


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

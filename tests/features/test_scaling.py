"""Running statistics of observations."""

import pytest
import torch as th

from sb3_ampo.features.scaling import RunningMoments


@pytest.mark.parametrize("size", [1e3, 1e30])
@pytest.mark.parametrize("first", [True, False])
def test_one_outlier_leaves_the_statistics_of_observations_usable(size, first):
    moments, batches = RunningMoments((2,)), th.randn(4, 512, 2, generator=th.Generator().manual_seed(0))
    batches[0 if first else 2, 7] = size
    for batch in batches:
        moments.update(batch)
    assert moments.mean.abs().max() < 0.1 and moments.gain.min() > 0.75


def test_a_lasting_change_of_scale_is_no_outlier():
    moments, batches = RunningMoments((1,)), th.randn(2, 512, 1, generator=th.Generator().manual_seed(0))
    batches[1] *= 1000
    for batch in batches:
        moments.update(batch)
    assert moments.variance.item() == pytest.approx(batches.var(correction=0).item(), rel=1e-4)

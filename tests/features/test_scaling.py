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


@pytest.mark.parametrize("placeholder", [-999, -9999, 1e30])
@pytest.mark.parametrize("share", [0.005, 0.02, 0.3])
def test_a_recurring_placeholder_leaves_the_unit_of_the_real_values(placeholder, share):
    moments, generator = RunningMoments((2,)), th.Generator().manual_seed(0)
    for _ in range(100):
        batch = 5 + th.randn(512, 2, generator=generator)
        moments.update(batch.masked_fill(th.rand(512, 2, generator=generator) < share, placeholder))
    assert (moments.mean - 5).abs().max() < 0.2 and 0.4 < moments.gain.min() <= moments.gain.max() < 1.3


def test_flags_and_rare_readings_are_no_placeholders():
    generator = th.Generator().manual_seed(0)
    jitter, rare = 1e-4 * th.randn(512, generator=generator), (th.arange(512) % 5 == 0).float()
    batch = th.stack([rare, rare * (1 + jitter), rare + jitter], 1)
    moments = RunningMoments((3,))
    moments.update(batch)
    th.testing.assert_close(moments.variance, batch.var(0, correction=0))

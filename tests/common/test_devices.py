"""Which device a model runs on."""

import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO
from sb3_ampo.common.devices import choose_device
from tests.support.envs import Cue, build


def test_auto_keeps_small_networks_on_the_cpu_and_mps_is_refused():
    small = build(AMPO, Cue()).policy
    convolutional = build(AMPO, Cue(spaces.Box(0, 1, (4, 4, 2), bool)), policy="CnnPolicy").policy
    assert choose_device(th.device("cuda"), True, small).type == "cpu"
    assert choose_device(th.device("cuda"), False, small).type == "cuda"
    assert choose_device(th.device("cuda"), True, convolutional).type == "cuda"
    with pytest.raises(ValueError, match="float64"):
        build(AMPO, Cue(), device="mps")

"""Which device a model runs on."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, NPGLogLinear
from sb3_ampo.common.devices import choose_device
from tests.support.envs import Cue, build, every_agent


def test_auto_keeps_small_networks_on_the_cpu_and_mps_is_refused():
    small = build(AMPO, Cue()).policy
    convolutional = build(AMPO, Cue(spaces.Box(0, 1, (4, 4, 2), bool)), policy="CnnPolicy").policy
    assert choose_device(th.device("cuda"), True, small).type == "cpu"
    assert choose_device(th.device("cuda"), False, small).type == "cuda"
    assert choose_device(th.device("cuda"), True, convolutional).type == "cuda"
    with pytest.raises(ValueError, match="float64"):
        build(AMPO, Cue(), device="mps")


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@every_agent
def test_on_a_gpu(agent, tmp_path):
    env = Cue(spaces.Box(0, 255, (36, 36, 1), np.uint8))
    options = {} if agent is NPGLogLinear else {"policy": "CnnPolicy"}
    build(agent, env, device="cuda", **options).learn(1000).save(tmp_path / "model")
    assert agent.load(tmp_path / "model", device="cpu").predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]

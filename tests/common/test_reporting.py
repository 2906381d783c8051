"""What reaches the logs."""

import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.learning.settings import TUNED
from tests.support.envs import Cue, build, every_agent
from tests.support.runs import logged


@every_agent
def test_tensorboard_gets_every_update(agent, tmp_path):
    build(agent, "CartPole-v1", tensorboard_log=str(tmp_path)).learn(192)
    events = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload()
    keys = ["step_size", "regression_error", "divergence", "entropy", "support_size", "explained_variance", "approx_kl"]
    for key in keys + (["condition_number"] if agent is NPGLogLinear else ["value_loss", "learning_rate", "loss"]):
        assert len(events.Scalars(f"train/{key}")) == 3
    assert events.Scalars("rollout/ep_rew_mean")


@every_agent
def test_the_last_updates_metrics_stay_readable_and_are_written_once(agent, tmp_path):
    model = build(agent, Cue(), step_size="geometric:1,2")
    assert logged(model, tmp_path, 128)["train/step_size"] == [1, 2]
    assert model.logger.name_to_value["train/step_size"] == 2
    model.learn(64)
    assert (tmp_path / "progress.csv").read_text().count("\n") == 1 + 3 + 2
    assert sum("2.0" in line.split(",") for line in (tmp_path / "progress.csv").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("agent", "space"),
    [
        (AMPO, spaces.Box(10, 12, (2,))),
        (MDPO, spaces.Discrete(3, start=10)),
        (NPGLogLinear, spaces.MultiDiscrete([3, 2], start=[10, 10])),
    ],
)
def test_tensorboard_gets_the_options_and_a_histogram_of_the_envs_actions(agent, space, tmp_path):
    build(agent, Cue(action_space=space), gamma=0.75, tensorboard_log=str(tmp_path)).learn(128)
    events = EventAccumulator(str(tmp_path / f"{agent.__name__}_1"), {"histograms": 0}).Reload()
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    options = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (options["gamma"].number_value, options["algorithm"].string_value) == (0.75, agent.__name__)
    assert agent is NPGLogLinear or set(options) >= set(TUNED)
    first, _ = (event.histogram_value for event in events.Histograms("rollout/actions"))
    assert 10 <= first.min < 10.5 and 11.5 < first.max <= 12 and first.num == 64 * np.prod(space.shape)

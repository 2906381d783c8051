"""What reaches the logs."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ampo import NPGLogLinear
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

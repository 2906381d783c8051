"""What the agents log beside an update's own values, and when."""

from typing import Any

import torch as th
from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat
from stable_baselines3.common.utils import explained_variance

from sb3_ampo.common.options import options_of

_ONLY_TENSORBOARD = ("stdout", "log", "json", "csv")
_HEADLINES = {"rollout/ep_rew_mean": 0.0, "train/explained_variance": 0.0, "train/entropy": 0.0}
# One chart for each question of the tuning guide.
_CHARTS = {
    "Is the return rising?": ["rollout/ep_rew_mean", "eval/mean_reward"],
    "Do steps go as far as asked?": ["train/divergence"],  # a pattern, which matches divergence_wanted too
    "Does the critic keep up?": ["train/explained_variance"],
    "Does the policy still explore?": ["train/entropy$", "train/std", "train/support_size", "train/score_decay"],
    "Is curiosity at work?": ["train/curiosity"],
    "Has the task changed?": ["train/disagreement"],
    "Do the scores fit?": ["train/regression_error"],
    "Is it fast?": ["time/fps"],
}


def record_options(model: Any) -> None:
    """Show the options and the settings in force as TensorBoard's hyperparameters, and lay out its charts."""
    if writers := _tensorboard_writers(model.logger):
        for writer in writers:
            writer.add_custom_scalars({"Tuning": {question: ["Multiline", tags] for question, tags in _CHARTS.items()}})
        values = {option.name: getattr(model, option.name) for option in options_of(type(model))}
        values |= model.settings_in_force | {"algorithm": model.algorithm_name, "n_envs": model.n_envs}
        plain = {name: value if isinstance(value, int | float | str) else str(value) for name, value in values.items()}
        model.logger.record("hparams", HParam(plain, _HEADLINES), _ONLY_TENSORBOARD)


def record_rollout(model: Any) -> None:
    buffer, logger, layout = model.rollout_buffer, model.logger, model.policy.layout
    logger.record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
    logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    if _tensorboard_writers(logger):
        choices = buffer.to_rows(buffer.actions) + layout.first_choice
        logger.record("rollout/actions", layout.entries(layout.to_env(choices)).to("cpu", th.float32), _ONLY_TENSORBOARD)


def write_last_update(logger: Logger, step: int) -> None:
    """SB3 logs before each update, which would lose the last one. Its metrics stay readable too, as PPO's do."""
    values, excluded = dict(logger.name_to_value), dict(logger.name_to_excluded)
    logger.dump(step)
    for key in filter(_is_update_metric, values):
        logger.record(key, values[key], excluded[key])


def drop_update_metrics(logger: Logger) -> None:
    for key in list(filter(_is_update_metric, logger.name_to_value)):
        del logger.name_to_value[key], logger.name_to_excluded[key]


def _is_update_metric(key: str) -> bool:
    return key.startswith("train/")


def _tensorboard_writers(logger: Logger) -> list[Any]:
    return [output.writer for output in logger.output_formats if isinstance(output, TensorBoardOutputFormat)]

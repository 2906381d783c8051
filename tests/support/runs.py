"""Reading what a model learned and logged."""

import csv
from dataclasses import replace

import numpy as np
import torch as th
from stable_baselines3.common.logger import configure

STATES = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32) / 10


def weights(model):
    return th.cat([tensor.double().ravel() for tensor in model.policy.state_dict().values()])


def settings_of(model, **changes):
    """The numbers of a neural model's coming update."""
    return replace(model._resolve()[0], **changes)


def prefers_the_answers(model, env):
    """Whether each cue of a ``Cue`` with discrete actions has its answer as the likeliest by far."""
    probabilities = model.action_probabilities(np.array(env.cues))
    return bool((probabilities[[0, 1], env.answers] > 1.5 * np.sort(probabilities)[:, -2]).all())


def logged(model, folder, n_steps):
    """Learn, and return the values of each key."""
    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(n_steps)
    rows = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}

"""Reading what a model learned and logged."""

import csv

import numpy as np
import torch as th
from stable_baselines3.common.logger import configure

STATES = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32) / 10


def weights(model):
    return th.cat([tensor.double().ravel() for tensor in model.policy.state_dict().values()])


def reaches(model, wanted, n_steps):
    """Whether the recent episodes come to average this return. Where a run stands at one step depends on the CPU."""
    while model.num_timesteps < n_steps:
        if np.mean([episode["r"] for episode in model.learn(1000, reset_num_timesteps=False).ep_info_buffer]) > wanted:
            return True
    return False


def logged(model, folder, n_steps):
    """Learn, and return the values of each key."""
    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(n_steps)
    rows = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}

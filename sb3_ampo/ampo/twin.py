"""A second critic. The policy seeks out actions that the first overrates, and backups would pile those errors up."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_ampo.ampo.critic_fit import prepare, regress
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.ampo.initialisation import initialise
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.settings import Settings

_LEAST_SHARE_OF_ROWS = 0.25


class Twin(nn.Module):
    """It learns the same returns by other gradient steps, so the two agree on the data and differ away from it."""

    value_moments: th.Tensor

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        self.critic = deepcopy(policy.critic).cpu().requires_grad_()
        self.critic.hidden.apply(initialise if policy.ortho_init else _reset)
        self.register_buffer("value_moments", th.zeros(2, dtype=th.float64))
        self.to(policy.device)
        self.optimizer = policy.make_optimizer(self, policy.optimizer.param_groups[0]["lr"])

    def restart(self) -> None:
        self.critic.restart(self.value_moments)

    @staticmethod
    def n_epochs(s: Settings) -> float:
        """The rows that it fits for each env step: those that the scores fit, unless it would then lag far behind."""
        return np.clip(s.n_epochs, _LEAST_SHARE_OF_ROWS * s.replay_ratio, s.replay_ratio).item() if s.pessimism else 0

    def catch_up(self, policy: AMPOPolicy) -> None:
        """If it joins a critic that has learned already, start as a copy. Its ignorance would pull all good values down."""
        if self.critic.is_blank and not policy.critic.is_blank:
            self.critic.load_state_dict(policy.critic.state_dict())
            self.value_moments.copy_(policy.value_moments)

    def fit(self, policy: AMPOPolicy, batch: Batch, fitter: Fitter, n_latest: int, s: Settings) -> None:
        """It trains no extractor, so the batch must hold the features as the critic's fit has left them."""
        critic = self.critic
        if not s.pessimism:
            if not critic.is_blank:  # its values would be stale if it were switched on again
                self.restart()
            return
        with th.no_grad():
            inputs = policy.critic_inputs(batch.features)
        columns = prepare(critic, self.value_moments, lambda rows: inputs[rows], batch, s)
        update_learning_rate(self.optimizer, s.learning_rate)
        fitter = replace(fitter, optimizer=self.optimizer, n_samples=math.ceil(self.n_epochs(s) * n_latest))
        with critic.dropping(s.dropout, fitter.rng):
            regress(critic, inputs, columns, fitter)


def _reset(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        module.reset_parameters()

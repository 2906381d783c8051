"""A second critic. The policy seeks out actions that the first overrates, and backups would pile those errors up."""

import math
from copy import deepcopy
from dataclasses import replace

import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_ampo.ampo.critic_fit import prepare, regress
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.ampo.policies import AMPOPolicy, initialise
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.settings import Settings

_SHARE_OF_ROWS = 0.5


class Twin(nn.Module):
    """It learns the same returns from other first weights, so the two agree on the data and differ away from it."""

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
    def n_rows(fitter: Fitter, s: Settings) -> int:
        """That it is to be fitted on, given the critic's ``fitter``."""
        return math.ceil(_SHARE_OF_ROWS * fitter.n_samples) if s.pessimism else 0

    def fit(self, policy: AMPOPolicy, batch: Batch, fitter: Fitter, s: Settings) -> None:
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
        with critic.dropping(s.dropout, fitter.rng):
            regress(critic, inputs, columns, replace(fitter, optimizer=self.optimizer, n_samples=self.n_rows(fitter, s)))


def _reset(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        module.reset_parameters()

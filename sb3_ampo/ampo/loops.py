"""Actions that change nothing, such as an unmasked illegal move or a step into a wall.

One such step costs next to nothing, so the critic can hardly tell it from the best action. But a greedy policy that takes it
once takes it for ever. Which actions they are is free of noise, so a small classifier learns it long before the critic could.
"""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from torch import nn
from torch.nn import functional as F

from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.ampo.soap import Soap
from sb3_ampo.learning.fitting import Fitter, in_chunks
from sb3_ampo.learning.heads import QEstimate
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.learning.settings import Settings

_WIDTHS, _RATE = [64, 64], 3e-3
_LEAST_REPEATS = 8


def loop_losses(batch: Batch, gamma: float) -> th.Tensor | None:
    """For each step that changed nothing, how far the value of repeating it for ever lies below V. Other steps have 0.

    None unless every such step that was tried again did the same again. Otherwise chance or a hidden state is at work,
    and waiting may be the best choice.
    """
    steps, features = batch.backup.steps, batch.features
    still = F.pad((features[:-1] == features[1:]).all(1), (0, 1)) & steps.continues
    if still.sum() < _LEAST_REPEATS:
        return None
    repeats = (still & (steps.choices == steps.choices.roll(-1, 0)).all(1)).roll(1)
    seen = repeats & steps.continues
    if seen.sum() < _LEAST_REPEATS or not still[seen].all() or (steps.rewards != steps.rewards.roll(1))[repeats].any():
        return None
    ending = 1 - gamma * (~steps.terminated[repeats]).float().mean()  # a time limit may terminate a loop
    return th.where(still, batch.values - steps.rewards / ending, 0).nan_to_num(0).clamp(min=0)


def _cross_entropy(outputs: th.Tensor, taken: th.Tensor, labels: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    logits = (outputs * taken).sum(1)
    return F.binary_cross_entropy_with_logits(logits, labels), taken * ((logits.sigmoid() - labels) / len(labels))[:, None]


class Loops(nn.Module):
    """Its logit for an action is a sum over the components. The critic and the rewards never see it."""

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        self.network = None
        if not policy.layout.continuous:
            self.network = ScaledMlp(policy.features_dim, policy.layout.n_scores, _WIDTHS, nn.ReLU, layer_norm=True)
        self.to(policy.device)
        self.optimizer = Soap([{"params": list(self.parameters())}], _RATE)  # type: ignore[list-item]

    def steer(
        self, q: QEstimate, losses: th.Tensor | None, batch: Batch, s: Settings, rng: np.random.Generator, logger: Logger
    ) -> QEstimate:
        """``q`` with each action marked down by what its loop would lose, and at most by ``impatience`` typical advantages."""
        if self.network is None or losses is None:
            return q
        old: Any = batch.old
        backup = batch.backup
        most = s.impatience * old.spread(old.advantages(q.values))
        if not most > 0:
            return q
        everywhere: Any = backup.policy.rows(slice(len(losses)))
        labels = (losses / (most * q.unit)).clamp(max=1)
        columns = backup.features[: len(losses)], everywhere.taken(backup.steps.choices).flatten(1), labels
        Fitter(self.optimizer, len(losses), s.batch_size, None, rng).regress(self.network, _cross_entropy, *columns)
        logits = in_chunks(self.network, batch.features).reshape(old.scores.shape)
        shares = old.advantages(logits, (old.probabilities * logits).sum((1, 2))).sigmoid()
        logger.record("train/loop_share", labels.mean().item())
        return q._replace(values=q.values - most * old.advantages(shares))

"""Fading out the inputs that the critic has learned by heart. Each rollout is data that it has not seen, and so tests them."""

import torch as th
from torch import nn

from sb3_ampo.ampo.critic import Critic
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.ampo.policies import AMPOPolicy
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.learning.scarcity import flatness

_MAX_ROWS = 1024
_KEPT = 0.9  # of the evidence, at each update
_DOUBT = 0.7  # standard errors
_LEAST_MOTION = 0.1
_NEGLIGIBLE = 0.03


class Relevance(nn.Module):
    """An input's effect is its standardised value times Q's slope along it. TD errors take back the share that is not real."""

    evidence: th.Tensor  # decaying sums of what the errors take back, of its square, and of the most that they could

    def __init__(self, policy: AMPOPolicy) -> None:
        super().__init__()
        self.register_buffer("evidence", th.zeros(3, len(policy.measured_features), device=policy.device))

    @th.no_grad()
    def fade(self, policy: AMPOPolicy, twin: Critic, batch: Batch, n_latest: int, most: float) -> None:
        """Shrink the weights of each input by up to this share. The fits that follow win back what the data support."""
        critic, columns = policy.critic, policy.measured_features
        if not most or critic.is_blank:
            return
        # Where the rewards stay level, no step bears an effect out, and those of a goal's place would look spurious.
        if (most := most * (1 - flatness(batch.backup.steps, policy.layout))) < _NEGLIGIBLE:
            return
        rows = slice(min(n_latest, _MAX_ROWS))
        effects = _effects(critic, batch.rows(rows))[:, columns]
        shares = most * self.weigh(effects, batch.td_errors[rows] / critic.scale, batch.backup.steps.continues[rows])
        # Under noisy rewards the critic overrates even what matters, and the scores, a sum of many steps, do not.
        uses = critic.first_layer.weight[:, columns].square().sum(0)
        minor = (1 - uses * uses.sum() / uses.square().sum()).nan_to_num(0).clamp(min=0) ** 4
        for network, share in ((critic, shares), (twin, shares), (policy.score_net, minor * shares)):
            _shrink(network, columns, share)

    def weigh(self, effects: th.Tensor, errors: th.Tensor, continues: th.Tensor) -> th.Tensor:
        """Add some consecutive steps to the evidence. Give the share of each effect that is spurious beyond doubt."""
        effects, errors = effects - effects.mean(0), errors - errors.mean()
        # An effect that lasts to the next step is in the target too, so the error can take back only the part that moves.
        motion = (effects.diff(dim=0).square() * continues[:-1, None]).sum(0) / (2 * continues[:-1].sum().clamp(min=1))
        unit = errors.square().mean() + 1e-12
        taken = -(errors @ effects) / (len(errors) * unit)
        size = motion.maximum(_LEAST_MOTION * effects.square().mean(0)) / unit
        self.evidence.mul_(self.evidence.new_tensor([[_KEPT], [_KEPT**2], [_KEPT]])).add_(th.stack([taken, taken**2, size]))
        all_taken, variance, all_sizes = self.evidence
        spurious = ((all_taken - _DOUBT * variance.sqrt()) / (all_sizes + 1e-12)).clamp(0, 1)
        # While a rare signal is silent, nothing would contradict an old verdict, and nothing would win its weights back.
        return spurious * (size / ((1 - _KEPT) * all_sizes + 1e-12)).clamp(max=1)


@th.enable_grad()
def _effects(critic: Critic, batch: Batch) -> th.Tensor:
    inputs = batch.features.detach().requires_grad_()
    q_values = critic.normalised_q(inputs, critic.describe(batch.old, batch.choices))
    return th.autograd.grad(q_values.sum(), inputs)[0] * batch.features


def _shrink(network: ScaledMlp, columns: th.Tensor, shares: th.Tensor) -> None:
    if network.first_layer.weight.requires_grad and not network.is_blank:
        network.first_layer.weight[:, columns] *= 1 - shares

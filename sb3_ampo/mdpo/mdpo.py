"""The MDPO agent."""

import torch as th

from sb3_ampo.ampo.configuration import DEFAULT_ACTION_WEIGHTING, uniform_share
from sb3_ampo.ampo.update import NeuralMirrorDescent, ScoreLoss
from sb3_ampo.learning.table import PolicyTable


class MDPO(NeuralMirrorDescent):
    """Mirror Descent Policy Optimization (Tomar et al., 2020), for any mirror map.

    It takes AMPO's arguments, policy and critic. Where AMPO regresses the scores, MDPO ascends
    E_s[η⟨Q, π_θ⟩ − D_h(π_θ, π^t)], with the gradient going through the projection.
    """

    algorithm_name = "MDPO"

    def _check_options(self) -> None:
        super()._check_options()
        if uniform_share(self.action_weighting) != uniform_share(DEFAULT_ACTION_WEIGHTING):
            raise ValueError("action_weighting has no effect on MDPO, which has no regression")

    def _score_loss(self, old: PolicyTable, targets: th.Tensor, weights: th.Tensor) -> ScoreLoss:
        policy = self.policy
        # In the regression's unit, so that one learning rate suits both agents.
        state_weights = old.state_weights * (len(targets) / policy.layout.n_components / policy.score_net.scale)

        def loss(scores: th.Tensor, targets: th.Tensor, state_weights: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
            probabilities, dual = (
                policy.project(scores, legal),
                policy.layout.each(policy.mirror_map.project_with_dual, scores, legal)[1],
            )
            # The targets are ∇h(π^t) + ηQ, so the surrogate's gradient in π is their difference from ∇h(π).
            return (((dual - targets) * probabilities).sum((1, 2)) * state_weights).mean()

        return ScoreLoss(loss, [targets, state_weights, *([] if old.legal is None else [old.legal])])

"""The MDPO agent."""

from typing import Any

import torch as th

from sb3_ampo.ampo.ampo import NeuralMirrorDescent
from sb3_ampo.ampo.evaluation import Batch
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.heads.table import DEFAULT_ACTION_WEIGHTING, uniform_share


class MDPO(NeuralMirrorDescent):
    """Mirror Descent Policy Optimization (Tomar et al., 2020), for any mirror map.

    It takes AMPO's arguments, policy and critic. Where AMPO regresses the scores, MDPO ascends
    E_s[η⟨Q, π_θ⟩ − D_h(π_θ, π^t)], with the gradient going through the projection.
    """

    algorithm_name = "MDPO"

    def _check_options(self) -> None:
        if uniform_share(self.action_weighting) != uniform_share(DEFAULT_ACTION_WEIGHTING):
            raise ValueError("action_weighting has no effect on MDPO, which has no regression")
        super()._check_options()

    def _fit_scores(
        self, fitter: Fitter, score: Any, inputs: Any, batch: Batch, targets: th.Tensor, weights: th.Tensor
    ) -> float:
        old = batch.old
        # In the regression's unit, so that one learning rate suits both agents.
        state_weights = old.state_weights * (len(targets) / old.layout.n_components / self.policy.score_net.scale.min())

        def loss(inputs: Any, targets: th.Tensor, state_weights: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
            return (old.surrogate(score(inputs), targets, legal) * state_weights).mean()

        return fitter.fit(loss, inputs, targets, state_weights, *([] if old.legal is None else [old.legal]))

"""The AMPO agent."""

import torch as th
from torch.nn import functional as F

from sb3_ampo.ampo.update import NeuralMirrorDescent, ScoreLoss
from sb3_ampo.learning.table import PolicyTable


class AMPO(NeuralMirrorDescent):
    """Approximate Mirror Policy Optimization (Alfano, Yuan and Rebeschini, 2023).

    Arguments that are not listed mean what they do in SB3's PPO. One that is left at None follows from the spaces and
    from the steps learned so far, as ``defaults.py`` sets out.

    :param learning_rate: the critic's; the score network's follows from it
    :param n_steps: steps per env in a rollout
    :param n_epochs: each network sees this many rollouts' worth of rows in an update
    :param gae_lambda: the λ of the critic's Retrace targets
    :param mirror_map: ``"entropy"``, ``"l2"``, ``"tsallis:q"``, ``"hyperbolic:b"``, or a ``MirrorMap``
    :param step_size: η, as a number, ``"lin_x"``, ``"geometric:start,ratio"``, ``"divergence:x"`` or an SB3 schedule.
        None is a divergence that suits the map
    :param ent_coef: regularises each step by the map's own h
    :param score_decay: the share of the old scores that each update drops. None solves for the share that holds
        the entropy, and bounds the gaps between scores
    :param normalize_advantage: divide Q by the advantages' spread
    :param advantage_clip: in units of the critic's own spread; None for no clipping, of wild rewards either
    :param doubly_robust: add the critic's sampled error to the target, which trades its bias for noise
    :param baseline: take per-state constants out of the target
    :param action_weighting: the regression's weights: ``"taken"``, ``"policy"``, ``"uniform"`` or ``"mixture:x"``
    :param state_weighting: ``"visits"``, or ``"discounted"`` by γ to the power of the step in the episode
    :param replay_size: steps of recent rollouts to keep
    :param n_bins: grid points for every dimension of a Box action, or one number for each
    """

    algorithm_name = "AMPO"

    def _score_loss(self, old: PolicyTable, targets: th.Tensor, weights: th.Tensor) -> ScoreLoss:
        """Least squares under v_t, in the score network's own unit."""
        scale = self.policy.score_net.scale

        def loss(scores: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> th.Tensor:
            return (F.mse_loss(scores / scale, targets, reduction="none") * weights).mean()

        return ScoreLoss(loss, [targets / scale, weights * (weights.numel() / old.layout.n_components)], least_squares=True)

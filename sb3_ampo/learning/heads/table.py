"""A score for each choice of each component, under any mirror map."""

import math
from dataclasses import dataclass
from functools import partial

import torch as th

from sb3_ampo.arrays import states_last
from sb3_ampo.common.distribution import log_probability
from sb3_ampo.descent import score_target, step_for_divergence
from sb3_ampo.learning.heads.base import MAX_IMPORTANCE_WEIGHT, Head, QEstimate
from sb3_ampo.learning.heads.exploration import bound_gaps, solve_decay
from sb3_ampo.learning.settings import Settings
from sb3_ampo.mirror_maps import Entropy, MirrorMap
from sb3_ampo.mirror_maps.base import centre
from sb3_ampo.parsing import number, split_choice
from sb3_ampo.spaces.actions import ActionLayout, as_columns

DEFAULT_ACTION_WEIGHTING = "mixture:0.1"
_DECAY_ROWS = 512  # the decay is solved on this many states
_SMOOTHING = 0.02  # a little of the uniform policy is cloned too, so that the critic gets to see the other actions
_LARGEST_OUTPUT = 8  # of the score network, as a root mean square


def uniform_share(action_weighting: str) -> float | None:
    """How much of v_t is uniform and not the policy; None for the taken actions."""
    match split_choice(str(action_weighting)):
        case ("taken", []):
            return None
        case ("policy", []):
            return 0.0
        case ("uniform", []):
            return 1.0
        case ("mixture", [share]):
            return number("x in action_weighting 'mixture:x'", share, high=1)
    raise ValueError(f"action_weighting must be 'taken', 'policy', 'uniform' or 'mixture:x'; got {action_weighting!r}")


@dataclass
class TableHead(Head):
    """Tensors are tables of the ``layout``, but for ``state_weights``."""

    mirror_map: MirrorMap
    probabilities: th.Tensor
    dual: th.Tensor  # ∇h(π)

    @classmethod
    def of(
        cls, scores: th.Tensor, state_weights: th.Tensor, layout: ActionLayout, mirror_map: MirrorMap, legal: th.Tensor | None
    ) -> "TableHead":
        scores, legal = states_last(scores), None if legal is None else legal.expand_as(scores)
        return cls(scores, state_weights, layout, legal, mirror_map, *layout.each(mirror_map.project_with_dual, scores, legal))

    def with_scores(self, scores: th.Tensor) -> "TableHead":
        return self.of(scores, self.state_weights, self.layout, self.mirror_map, self.legal)

    def entropy(self, probabilities: th.Tensor) -> float:
        """Shannon's, of any policy on these states."""
        return -self.mean(th.xlogy(probabilities, probabilities))

    def only_legal(self, values: th.Tensor) -> th.Tensor:
        return values if self.legal is None else values.masked_fill(~self.legal, 0.0)

    def uniform(self) -> th.Tensor:
        allowed = self.only_legal(th.ones_like(self.probabilities))
        return self.layout.each(lambda table: table / table.sum(-1, keepdim=True), allowed)

    def taken(self, choices: th.Tensor) -> th.Tensor:
        return th.zeros_like(self.probabilities).scatter_(-1, as_columns(choices, self.probabilities), 1.0)

    def log_prob(self, choices: th.Tensor) -> th.Tensor:
        return log_probability(self.probabilities, choices)

    def contrast(self, choices: th.Tensor) -> th.Tensor:
        return self.taken(choices) - self.probabilities

    def advantages(self, q_values: th.Tensor, values: th.Tensor | None = None) -> th.Tensor:
        centred = self.layout.each(lambda q, p: q - (p * q).sum(-1, keepdim=True), q_values, self.probabilities)
        return self.only_legal(centred if values is None else centred + values[:, None, None])

    def spread(self, advantages: th.Tensor) -> float:
        """Under the policy mixed with a little of the uniform one."""
        return math.sqrt(self.mean(self.probabilities.lerp(self.uniform(), 0.1) * advantages.double() ** 2))

    def sampled_q(self, choices: th.Tensor, errors: th.Tensor, ratios: th.Tensor) -> th.Tensor:
        weights = (ratios[:, None, None] / self.probabilities.clamp(min=1e-30)).clamp(max=MAX_IMPORTANCE_WEIGHT)
        return self.advantages(self.taken(choices) * weights * errors[:, None, None])

    def step_for(self, q_values: th.Tensor, divergence: float) -> float:
        centred = partial(self.layout.each, centre)
        return step_for_divergence(self.mirror_map, self.probabilities, q_values, self.state_weights, divergence, centred)

    def score_unit(self) -> float:
        return self.mirror_map.score_unit(self.layout.width)

    def widest_gap(self, stray_share: float) -> float:
        """The gap below the best score that leaves about this probability to all the other choices."""
        return self.score_unit() * math.log(max(self.layout.width - 1, 1) / stray_share)

    def share_with_a_choice(self) -> float:
        if self.legal is None:
            return 1.0
        uniform = self.uniform()
        return self.mean(((uniform > 0) & (uniform < 1)).flatten(1).any(1))

    def target(self, q: QEstimate, step_size: float, s: Settings) -> tuple[th.Tensor, float]:
        # Less the projection's shift, ∇h(π) is the old scores on the support: the network has nothing to relearn.
        dual = self.layout.each(_level_with_scores, self.dual, self.scores, self.probabilities) if s.baseline else self.dual

        def decayed(head: TableHead, decay: float) -> th.Tensor:
            rows = slice(len(head.scores))
            return score_target((1 - decay) * dual[rows], q.values[rows], step_size, s.ent_coef)

        few, decay = self.rows(slice(_DECAY_ROWS)), s.score_decay
        if decay is None:
            decay = max(solve_decay(few, partial(decayed, few), s.entropy_floor, s.max_decay), q.least_decay)
        targets = decayed(self, decay)
        if s.stray_share > 0:
            targets = bound_gaps(self, targets, self.widest_gap(s.stray_share))
        # The noise goes in after the bound, which would otherwise cut off one side of it.
        return self.only_legal(
            targets + score_target(th.zeros(()), th.as_tensor(q.sampled_error), step_size, s.ent_coef)
        ), decay

    def network_scale(self, targets: th.Tensor) -> float:
        size = math.sqrt(self.mean(self.uniform() * targets.double() ** 2) / self.layout.n_components)
        return max(self.score_unit(), size / _LARGEST_OUTPUT)

    def regression_weights(self, choices: th.Tensor, s: Settings) -> th.Tensor:
        share = uniform_share(s.action_weighting)
        return self.taken(choices) if share is None else self.probabilities.lerp(self.uniform(), share)

    def surrogate(self, scores: th.Tensor, targets: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        """The targets are ∇h(π^t) + ηQ, so the gradient in π is their difference from ∇h(π)."""
        dual = self.layout.each(self.mirror_map.project_with_dual, scores, legal)[1]
        return ((dual - targets) * self.layout.each(self.mirror_map.project, scores, legal)).sum((1, 2))

    def cloning_gradient(self, choices: th.Tensor) -> th.Tensor:
        """That of the map's Fenchel-Young loss. Unlike the likelihood's, it still pulls on an action of probability 0."""
        return self.probabilities - self.taken(choices).lerp(self.uniform(), _SMOOTHING)

    def movement(self, new_scores: th.Tensor) -> dict[str, float]:
        after, before = self.with_scores(new_scores).probabilities.double(), self.probabilities.double()
        moved = max(self.mean(self.mirror_map.divergence(after, before, self.dual.double())), 0.0)
        # Sparse maps can make the true KL infinite, so there its logarithms are floored.
        kl = moved if type(self.mirror_map) is Entropy else self.mean(after * ((after + 1e-8) / (before + 1e-8)).log())
        support = self.mean(after > 0) / self.layout.n_components
        return {"divergence": moved, "approx_kl": kl, "entropy": self.entropy(after), "support_size": support}


def _level_with_scores(dual: th.Tensor, scores: th.Tensor, probabilities: th.Tensor) -> th.Tensor:
    return dual - (probabilities * (dual - scores)).sum(-1, keepdim=True)

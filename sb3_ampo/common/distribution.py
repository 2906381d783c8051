"""A policy on a batch of states, behind SB3's ``Distribution`` interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from torch.distributions import Categorical, Normal

from sb3_ampo.arrays import Array, namespace
from sb3_ampo.learning.randomness import normal_like
from sb3_ampo.spaces.actions import ActionLayout, as_columns
from sb3_ampo.spaces.box import BoxLayout


class ProjectedDistribution(Distribution):
    """π(·|s) for a batch of states, over actions as the env takes them. A Box action counts as its nearest bin."""

    def __init__(self, layout: ActionLayout, probabilities: th.Tensor, choose: Callable[[th.Tensor, bool], th.Tensor]) -> None:
        self.layout, self.probabilities, self.choose = layout, probabilities, choose

    @property
    def distribution(self) -> Categorical | list[Categorical]:  # type: ignore[override]
        """As on PPO's: one ``Categorical`` for a Discrete space, and else one for each component."""
        parts = [Categorical(part) for part in self.layout.flatten(self.probabilities).split(self.layout.sizes.tolist(), 1)]
        return parts[0] if isinstance(self.layout.space, spaces.Discrete) else parts

    def proba_distribution_net(self, latent_dim: int) -> th.nn.Module:
        return th.nn.Linear(latent_dim, self.layout.n_scores)

    def proba_distribution(self, probabilities: th.Tensor) -> "ProjectedDistribution":
        self.probabilities = probabilities
        return self

    def log_prob(self, actions: Any) -> th.Tensor:
        return log_probability(self.probabilities, self.layout.to_choices(actions))

    def entropy(self) -> th.Tensor:
        p = self.probabilities
        return -(p * (p + (p == 0)).log()).sum((1, 2))

    def sample(self) -> Any:
        return self.layout.to_env(self.choose(self.probabilities, False))

    def mode(self) -> Any:
        choices = self.choose(self.probabilities, True)
        return (
            self.layout.between_bins(choices, self.probabilities) if self.layout.interpolated else self.layout.to_env(choices)
        )

    def act(self, deterministic: bool) -> tuple[Any, th.Tensor]:
        """Actions, and their log-probabilities."""
        choices = self.choose(self.probabilities, deterministic)
        return self.mode() if deterministic else self.layout.to_env(choices), log_probability(self.probabilities, choices)

    def actions_from_params(self, probabilities: th.Tensor, deterministic: bool = False) -> Any:
        return self.proba_distribution(probabilities).get_actions(deterministic)

    def log_prob_from_params(self, probabilities: th.Tensor) -> tuple[Any, th.Tensor]:
        return self.proba_distribution(probabilities).act(False)


class GaussianDistribution(DiagGaussianDistribution):
    """A Gaussian for each entry, from scores that hold its mean and its log deviation. The bounds clip its actions."""

    def __init__(self, layout: BoxLayout, scores: th.Tensor, rng: np.random.Generator) -> None:
        self.layout, self.scores, self.rng, self.action_dim = layout, scores, rng, layout.n_components

    @property
    def distribution(self) -> Normal:  # type: ignore[override]
        """In the env's own units, with the entries flattened."""
        layout, (mean, log_std) = self.layout, self.scores.unbind(-1)
        return Normal(mean * layout.unit + layout.centre, log_std.exp() * layout.unit, validate_args=False)

    @property
    def probabilities(self) -> th.Tensor:
        """The mass that lies nearest to each value of the layout's grid, (batch, n_components, width)."""
        below = 0.5 + 0.5 * th.erf((self.layout.edges - self.scores[..., :1]) / self.scores[..., 1:].exp() * 0.5**0.5)
        return th.nn.functional.pad(below, (0, 1), value=1.0) - th.nn.functional.pad(below, (1, 0))

    def log_prob(self, actions: Any) -> th.Tensor:
        return super().log_prob(self.layout.entries(actions).to(self.layout.unit.dtype))

    def entropy(self) -> th.Tensor:
        return self.distribution.entropy().sum(1)

    def sample(self) -> th.Tensor:
        return self.layout.to_env(draw_gaussian(self.scores, normal_like(self.scores[..., 0], self.rng)))

    def mode(self) -> th.Tensor:
        return self.layout.to_env(self.scores[..., 0])

    def act(self, deterministic: bool) -> tuple[th.Tensor, th.Tensor]:
        """Actions, and their log-densities."""
        actions = self.get_actions(deterministic)
        return actions, super().log_prob(actions.flatten(1) if actions.ndim > 1 else actions[:, None])


def draw_gaussian(scores: Array, noise: Array) -> Array:
    return scores[..., 0] + namespace(scores).exp(scores[..., 1]) * noise


def log_probability(probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
    """log π(a|s) of the choices (batch, n_components), summed over the components."""
    return probabilities.gather(-1, as_columns(choices, probabilities)).log().sum((1, 2))

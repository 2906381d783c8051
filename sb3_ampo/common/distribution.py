"""A projected policy behind SB3's ``Distribution`` interface."""

from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from torch.distributions import Categorical

from sb3_ampo.spaces.actions import ActionLayout, as_columns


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
        return self.layout.to_env(self.choose(self.probabilities, True))

    def actions_from_params(self, probabilities: th.Tensor, deterministic: bool = False) -> Any:
        return self.proba_distribution(probabilities).get_actions(deterministic)

    def log_prob_from_params(self, probabilities: th.Tensor) -> tuple[Any, th.Tensor]:
        actions = self.actions_from_params(probabilities)
        return actions, self.log_prob(actions)


def log_probability(probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
    """log π(a|s) of the choices (batch, n_components), summed over the components."""
    return probabilities.gather(-1, as_columns(choices, probabilities)).log().sum((1, 2))

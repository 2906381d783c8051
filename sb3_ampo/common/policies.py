"""The policy head that all agents share: scores in, probabilities and actions out."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.actions import ActionLayout, sample_choices
from sb3_ampo.common.observations import check_observations, count, leaf_spaces
from sb3_ampo.mirror_maps import MirrorMap, make_mirror_map
from sb3_ampo.mirror_maps.base import BuiltinMirrorMap

Observation: TypeAlias = np.ndarray | dict[str, np.ndarray]


class ProjectionPolicy(BasePolicy):
    """π(·|s) is the mirror map's projection of ``scores(s)``, one for each action component."""

    trained_with_masks: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mirror_map: str | MirrorMap,
        n_bins: int | None,
        **kwargs: Any,
    ) -> None:
        leaf_spaces(observation_space)
        super().__init__(observation_space, action_space, **kwargs)
        self.mirror_map = make_mirror_map(mirror_map)
        self.n_bins = n_bins
        self.layout = ActionLayout(action_space, n_bins)
        self.score_unit = self.mirror_map.score_unit(self.layout.width)
        self.register_buffer("trained_with_masks", th.tensor(False))
        self._warned_of_missing_masks = False

    @abstractmethod
    def scores(self, obs: PyTorchObs) -> th.Tensor:
        """(batch, n_components, width)."""

    @abstractmethod
    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        """V(s) in the reward's own unit, (batch, 1). It needs no action mask."""

    @property
    def device(self) -> th.device:
        return self.trained_with_masks.device

    def scorer(self) -> Callable[[Any], np.ndarray]:
        """``scores`` from NumPy to NumPy, good until the weights change. Subclasses return a faster one where they can."""

        @th.no_grad()
        def score(observations: Observation) -> np.ndarray:
            return self.scores(obs_as_tensor(observations, self.device)).cpu().numpy()

        return score

    def legal_or_padding(self, legal: th.Tensor | None) -> th.Tensor | None:
        """The mask to project with: the env's, or else the layout's padding, if there is any."""
        return self.layout.real if legal is None and self.layout.padded else legal

    def probabilities(self, obs: PyTorchObs, legal: th.Tensor | None = None) -> th.Tensor:
        """(batch, n_components, width). ``legal`` has the same shape."""
        return self.mirror_map.project(self.scores(obs), self.legal_or_padding(legal))

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Actions, values and log-probabilities, as SB3's actor-critic policies give them."""
        probabilities = self.probabilities(obs, self._read_masks(action_masks, obs))
        choices = self.choose(probabilities, deterministic)
        return self.layout.to_env(choices), self.predict_values(obs), log_probability(probabilities, choices)

    @staticmethod
    def choose(probabilities: th.Tensor, deterministic: bool) -> th.Tensor:
        if deterministic:
            return probabilities.argmax(-1)
        return sample_choices(probabilities.double(), th.rand_like(probabilities[..., :1]))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self.layout.to_env(self.choose(self.probabilities(observation), deterministic))

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """An action for one observation or a batch. ``action_masks`` is true where an action is legal."""
        probabilities, batched = self._user_probabilities(observation, action_masks)
        actions = self.layout.to_env(self.choose(probabilities, deterministic)).cpu().numpy()
        return (actions if batched else actions.squeeze(0)), state

    def action_probabilities(self, observation: Observation, action_masks: Any = None) -> np.ndarray:
        """π(·|s), with the components side by side on the last axis, as in sb3-contrib's masks."""
        probabilities, batched = self._user_probabilities(observation, action_masks)
        flat = self.layout.flatten(probabilities).cpu().numpy()
        return flat if batched else flat[0]

    def obs_to_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        space = self.observation_space
        if not (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1):
            return super().obs_to_tensor(observation)
        array = np.asarray(observation)  # SB3 would take the first axis of such a space for a batch
        if array.shape[-space.nvec.ndim :] != space.shape:
            raise ValueError(f"Observations of shape {array.shape} do not belong to {space}")
        return obs_as_tensor(array.reshape(-1, *space.shape), self.device), array.ndim > space.nvec.ndim

    @th.no_grad()
    def _user_probabilities(self, observation: Observation, action_masks: Any) -> tuple[th.Tensor, bool]:
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("Got an (observation, info) pair from Gymnasium's reset(); pass the observation alone")
        if self.training:
            self.set_training_mode(False)
        obs, batched = self.obs_to_tensor(observation)
        check_observations(obs, self.observation_space)
        if action_masks is None and self.trained_with_masks and not self._warned_of_missing_masks:
            self._warned_of_missing_masks = True
            warnings.warn("This model was trained with action masks; without action_masks= it may act illegally", stacklevel=5)
        return self.probabilities(obs, self._read_masks(action_masks, obs)), batched

    def _read_masks(self, action_masks: Any, obs: PyTorchObs) -> th.Tensor | None:
        if action_masks is None:
            return None
        return th.as_tensor(numpy_twin(self.layout).read_masks(action_masks, count(obs)), device=self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "mirror_map": self.mirror_map.spec if isinstance(self.mirror_map, BuiltinMirrorMap) else self.mirror_map,
            "n_bins": self.n_bins,
        }


def log_probability(probabilities: th.Tensor, choices: th.Tensor) -> th.Tensor:
    """log π(a|s) of the choices (batch, n_components), summed over the components."""
    return probabilities.gather(-1, choices.unsqueeze(-1)).log().sum((1, 2))

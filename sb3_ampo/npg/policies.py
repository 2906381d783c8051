"""The log-linear policy, π ∝ exp(θᵀx(s, a)), with a linear V beside it."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_ampo.arrays import Array, cast, numpy_twin
from sb3_ampo.common.architecture import Architecture
from sb3_ampo.common.overrides import is_stock, overrides
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.features import Features, JointFeatures, make_features
from sb3_ampo.features.base import Active
from sb3_ampo.features.builtin import MAX_WEIGHTS, BuiltinFeatures, ScaledFeatures, default_features
from sb3_ampo.parsing import flag, refuse_unknown
from sb3_ampo.spaces.observations import map_leaves


def combine(features: Array | Active, weights: Array) -> Array:
    """features @ weights, for dense and sparse features alike."""
    if isinstance(features, Active):
        return weights[features.indices].sum(1) * features.value
    return cast(features, "float32") @ weights


class LinearPolicy(ProjectionPolicy):
    """:param normalize_observations: whether built-in features scale unbounded entries by what is seen of them"""

    q_weights: th.Tensor
    value_weights: th.Tensor
    advantage_size: th.Tensor  # in recent updates
    numbers_per_step = 0  # what dense features hold for each step of a rollout

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        features: str | Features | None = None,
        n_bins: int | None = None,
        normalize_observations: bool = True,
        architecture: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown("LinearPolicy, which has no neural network,", unknown, ["normalize_observations"], TypeError)
        chosen = (
            replace(Architecture.for_actions(action_space, n_bins), encoders={"": "compressed"})
            if architecture is None
            else Architecture(**architecture)
        )
        super().__init__(observation_space, action_space, "entropy", n_bins, chosen)
        observation_space = self.observation_space
        n_scores = self.layout.n_scores
        self.normalize_observations = flag("normalize_observations", normalize_observations)
        # In a tuple, so that a user's module is not registered a second time.
        self._features_spec = (default_features(observation_space) if features is None else features,)
        self.features = make_features(
            self._features_spec[0], observation_space, n_scores, self.normalize_observations, compress=bool(chosen.encoders)
        )
        shape = (self.features.n_features, 1 if self.features.joint else n_scores)
        if shape[0] * shape[1] > MAX_WEIGHTS:
            raise ValueError(f"These features have d = {shape[0] * shape[1]:,}; the limit is {MAX_WEIGHTS:,}")
        self.theta = nn.Parameter(th.zeros(shape), requires_grad=False)
        self.register_buffer("q_weights", th.zeros(shape))
        self.register_buffer("value_weights", th.zeros(self._check_features(), 1))
        self.register_buffer("advantage_size", th.zeros((), dtype=th.float64))

    def _check_features(self) -> int:
        """Try the features on one observation, and return how many V has."""
        obs = obs_as_tensor(
            map_leaves(lambda leaf: np.asarray(leaf)[None], deepcopy(self.observation_space).sample()), th.device("cpu")
        )
        action_features, value_features = self.encode(obs)
        expected = (1, *([self.layout.n_choices] if self.features.joint else []), self.features.n_features)
        if isinstance(action_features, Active):
            return self.features.n_features
        if tuple(action_features.shape) != expected:
            raise ValueError(f"features gave shape {tuple(action_features.shape)} for one observation; expected {expected}")
        self.numbers_per_step = action_features.numel()
        return value_features.shape[-1]

    def encode(self, obs: PyTorchObs) -> tuple[Any, Any]:
        """The features of the scores and those of V, which are the same object for state features."""
        features = self.features(obs)
        return features, self.features.value_features(obs) if isinstance(self.features, JointFeatures) else features

    def scores_from(self, features: Array | Active, weights: th.Tensor) -> th.Tensor:
        scores = combine(features, weights)
        if self.features.joint:
            return scores[:, self.layout.mask_columns, 0]
        return scores.reshape(-1, *self.layout.table_shape)

    def scores(self, obs: PyTorchObs) -> th.Tensor:
        return self.scores_from(self.features(obs), self.theta)

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return combine(self.encode(obs)[1], self.value_weights)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Any, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """θ is a plain array to its readers, until a loop such as behaviour cloning's asks here for its gradient."""
        if th.is_grad_enabled():
            self.theta.requires_grad_()
        return super().evaluate_actions(obs, actions, action_masks)

    def adapt_features(self, obs: PyTorchObs) -> bool:
        """Show the features a batch, and say whether they changed."""
        if isinstance(self.features, ScaledFeatures) and self.theta.any():
            self.features.inputs.hold()
        return self.features.adapt(obs)

    def update_statistics(self, obs: PyTorchObs) -> None:
        self.adapt_features(obs)

    def scorer(self) -> Callable[[Any], np.ndarray]:
        if not (isinstance(self.features, BuiltinFeatures) and is_stock(self.features)) or overrides(
            self, "scores", "scores_from"
        ):
            return super().scorer()
        encode, theta = numpy_twin(self.features).forward, self.theta.numpy(force=True)
        shape = (-1, *self.layout.table_shape)
        return lambda obs: combine(encode(obs), theta).reshape(shape)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = super()._get_constructor_parameters()
        del parameters["mirror_map"]
        return parameters | {"features": self._features_spec[0], "normalize_observations": self.normalize_observations}

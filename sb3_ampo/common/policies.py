"""The policy head that all agents share: scores in, probabilities and actions out."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device, obs_as_tensor

from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.architecture import Architecture
from sb3_ampo.common.distribution import GaussianDistribution, ProjectedDistribution
from sb3_ampo.common.overrides import overrides, stock_method
from sb3_ampo.learning.randomness import make_generator, uniform_like
from sb3_ampo.migration import FORMAT_VERSION, upgrade_policy
from sb3_ampo.mirror_maps import Entropy, MirrorMap, make_mirror_map
from sb3_ampo.mirror_maps.base import BuiltinMirrorMap
from sb3_ampo.spaces.actions import as_columns, sample_choices
from sb3_ampo.spaces.box import BoxLayout
from sb3_ampo.spaces.components import Bins
from sb3_ampo.spaces.masks import MASK_KEY, holds_masks, legal_in_observation
from sb3_ampo.spaces.observations import check_observations, count, leaf_spaces, spaced, take
from sb3_ampo.spaces.structure import by_path, flat_space

Observation: TypeAlias = Any  # an array, or a dict or tuple in the form of the env's space
AnyDistribution: TypeAlias = ProjectedDistribution | GaussianDistribution


_CHECKED_ROWS = 256


@ActorCriticPolicy.register  # libraries such as `imitation` look for this class before they call `evaluate_actions`
class ProjectionPolicy(BasePolicy):
    """π(·|s) is the mirror map's projection of ``scores(s)``, one for each action component."""

    trained_with_masks: th.Tensor
    recurrent = False
    state_shape: tuple[int, ...] = (0,)  # of the memory

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mirror_map: str | MirrorMap,
        n_bins: Bins,
        architecture: Architecture,
        **kwargs: Any,
    ) -> None:
        observation_space = flat_space(observation_space)
        leaf_spaces(observation_space)
        super().__init__(observation_space, action_space, **kwargs)
        self.n_bins, self.architecture, self.layout = n_bins, architecture, architecture.layout(action_space)
        self.use_map(mirror_map)
        self.reads_observation_masks = holds_masks(observation_space, self.layout)
        self.register_buffer("trained_with_masks", th.tensor(False), persistent=False)
        self._warned_of_missing_masks = False

    def use_map(self, spec: str | MirrorMap) -> None:
        mirror_map = make_mirror_map(spec)
        if self.layout.continuous and type(mirror_map) is not Entropy:
            raise ValueError(
                f"mirror_map={spec!r} needs bins, and this model has entropy's Gaussian head: build a model with that map, "
                "or with n_bins"
            )
        self.mirror_map = mirror_map

    @property
    def score_unit(self) -> float:
        return self.mirror_map.score_unit(self.layout.width)

    @cached_property
    def rng(self) -> np.random.Generator:
        """What ``predict`` and ``forward`` sample with. An agent replaces it with one that follows its seed."""
        return make_generator(None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """What the env has shown of masks and bounds goes in the metadata, since people average and perturb the entries."""
        state = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata"):
            state._metadata[kwargs.get("prefix", "")[:-1]].update(self._flags())
        return state

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any) -> None:
        self._take_flags(local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _flags(self) -> dict[str, Any]:
        flags = {"trained_with_masks": bool(self.trained_with_masks), "observation_masks": self.reads_observation_masks}
        return flags | ({"action_limit": self.layout.limit} if isinstance(self.layout, BoxLayout) else {})

    def _take_flags(self, flags: dict[str, Any]) -> None:
        self.trained_with_masks.fill_(bool(flags.get("trained_with_masks", self.trained_with_masks)))
        self.reads_observation_masks = flags.get("observation_masks", self.reads_observation_masks)
        if isinstance(self.layout, BoxLayout):
            self.layout.confine(flags.get("action_limit", self.layout.limit))

    @abstractmethod
    def scores(self, obs: PyTorchObs) -> th.Tensor:
        """A table of the ``layout``: as a rule (batch, n_components, width)."""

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

    def project(self, scores: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
        return self.layout.each(self.mirror_map.project, scores, self.legal_or_padding(legal))

    def probabilities(self, obs: PyTorchObs, legal: th.Tensor | None = None) -> th.Tensor:
        """A table of the layout's choices, as ``legal`` is."""
        return self.distribution_from(self.scores(obs), legal).probabilities

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Actions, values and log-probabilities, as SB3's actor-critic policies give them."""
        actions, log_probs = self.get_distribution(obs, action_masks).act(deterministic)
        return actions, self.predict_values(obs), log_probs

    def get_distribution(self, obs: PyTorchObs, action_masks: Any = None) -> AnyDistribution:
        legal = self._read_masks(action_masks, obs)
        if self.layout.continuous:
            return self.distribution_from(self.scores(obs))
        return ProjectedDistribution(self.layout, self.probabilities(obs, legal), self._choose)

    def distribution_from(self, scores: th.Tensor, legal: th.Tensor | None = None) -> AnyDistribution:
        if isinstance(self.layout, BoxLayout):
            return GaussianDistribution(self.layout, scores, self.rng)
        return ProjectedDistribution(self.layout, self.project(scores, legal), self._choose)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Any, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Values, log-probabilities and entropies, with gradients, for actions as the env takes them."""
        distribution = self.get_distribution(obs, action_masks)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    @th.no_grad()
    def refuse_ignored_overrides(self, obs: PyTorchObs, choices: th.Tensor) -> None:
        """Updates call neither of these two methods, so an override may watch their results but not change them."""
        rows = spaced(len(choices), _CHECKED_ROWS)
        for name in ("predict_values", "evaluate_actions"):
            if not overrides(self, name):
                continue
            arguments = [take(obs, rows), *([self.layout.to_env(choices[rows])] if name == "evaluate_actions" else [])]
            found, stock = (method(*arguments) for method in (getattr(self, name), stock_method(self, name)))
            try:
                th.testing.assert_close(found, stock, equal_nan=True)
            except (AssertionError, TypeError):
                raise TypeError(
                    f"{type(self).__name__}.{name} changes the results, but an update does not call it. Override scores, "
                    "extract_features or _build_mlp_extractor instead"
                ) from None

    @staticmethod
    def choose(probabilities: th.Tensor, deterministic: bool, rng: np.random.Generator | None = None) -> th.Tensor:
        """Choice indices: the likeliest, or a sample."""
        if deterministic:
            return probabilities.argmax(-1)
        return sample_choices(probabilities.double(), uniform_like(probabilities[..., :1], rng or make_generator(None)))

    def _choose(self, probabilities: th.Tensor, deterministic: bool) -> th.Tensor:
        generator = [] if deterministic or overrides(self, "choose") else [self.rng]
        return self.layout.pick(lambda table: self.choose(table, deterministic, *generator), probabilities)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False, action_masks: Any = None) -> th.Tensor:
        return self.get_distribution(observation, action_masks).get_actions(deterministic)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """An action for one observation or a batch. ``action_masks`` is true where an action is legal."""
        obs, batched = self._read_observation(observation, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}  # an override written for PPO takes none
        with th.no_grad():
            return self._for_user(self._predict(obs, deterministic, **masks), batched), state

    def _for_user(self, actions: Any, batched: bool) -> Any:
        actions = self.layout.for_each_env(actions)
        return actions if batched else actions[0] if self.layout.composite else actions.squeeze(0)

    def action_probabilities(self, observation: Observation, action_masks: Any = None) -> np.ndarray:
        """π(·|s), with the components side by side on the last axis, as in sb3-contrib's masks."""
        obs, batched = self._read_observation(observation, action_masks)
        with th.no_grad():
            return self._flat_for_user(self.get_distribution(obs, action_masks).probabilities, batched)

    def _flat_for_user(self, probabilities: th.Tensor, batched: bool) -> np.ndarray:
        flat = self.layout.flatten(probabilities).cpu().numpy()
        return flat if batched else flat[0]

    def obs_to_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            observation = by_path(observation, space.spaces)
            if observation.keys() != space.spaces.keys():
                raise ValueError(f"The observation has the entries {list(observation)}; expected {list(space.spaces)}")
        if not (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1):
            return super().obs_to_tensor(observation)
        array = np.asarray(observation)  # SB3 would take the first axis of such a space for a batch
        if array.shape[-space.nvec.ndim :] != space.shape:
            raise ValueError(f"Observations of shape {array.shape} do not belong to {space}")
        return obs_as_tensor(array.reshape(-1, *space.shape), self.device), array.ndim > space.nvec.ndim

    def _read_observation(self, observation: Observation, action_masks: Any) -> tuple[PyTorchObs, bool]:
        space = self.observation_space
        fits = isinstance(space, spaces.Dict) and by_path(observation, space.spaces).keys() == space.spaces.keys()
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict) and not fits:
            raise ValueError("Got an (observation, info) pair from Gymnasium's reset(); pass the observation alone")
        if self.training:
            self.set_training_mode(False)
        obs, batched = self.obs_to_tensor(observation)
        check_observations(obs, self.observation_space)
        unmasked = action_masks is None and not self.reads_observation_masks
        if unmasked and self.trained_with_masks and not self._warned_of_missing_masks:
            self._warned_of_missing_masks = True
            warnings.warn("This model was trained with action masks; without action_masks= it may act illegally", stacklevel=4)
        return obs, batched

    def read_demonstrations(
        self, observations: Any, actions: Any, action_masks: Any
    ) -> tuple[Any, th.Tensor, th.Tensor | None]:
        """As observations, choices and legal choices. It checks all but the observations."""
        if self.recurrent:
            raise ValueError("pretrain takes single steps, from which a recurrent policy cannot learn what to remember")
        obs, choices = self.obs_to_tensor(observations)[0], self.layout.to_choices(actions)
        if count(obs) != len(choices):
            raise ValueError(f"pretrain needs one action for each observation; actions has {len(choices)} of {count(obs)}")
        self.layout.check_actions(actions, choices)
        legal = self._read_masks(action_masks, obs)
        if legal is not None and not (allowed := legal.gather(-1, as_columns(choices, legal)).flatten(1).all(1)).all():
            raise ValueError(f"The action in row {int(allowed.int().argmin())} of actions is illegal under action_masks")
        return obs, choices, legal

    def update_statistics(self, obs: PyTorchObs) -> None:
        """Adapt the scaling of observations to a batch of them."""

    def cloning_parameters(self) -> tuple[list[th.Tensor], float]:
        """The weights that ``pretrain`` fits, and Adam's rate for them. These suit a linear policy."""
        return list(self.parameters()), 0.1

    def _read_masks(self, action_masks: Any, obs: Any) -> th.Tensor | None:
        if action_masks is None:
            return (
                legal_in_observation(self.layout, obs[MASK_KEY], self.observation_space)
                if self.reads_observation_masks
                else None
            )
        if self.layout.continuous:
            raise ValueError("action_masks need bins, and this model has a Gaussian head: build it with n_bins")
        return th.as_tensor(numpy_twin(self.layout).read_masks(action_masks, count(obs)), device=self.device)

    def save(self, path: str) -> None:
        content = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
        th.save(content | {"format_version": FORMAT_VERSION}, path)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        """As SB3's, but the policy is rebuilt with the architecture that it was saved with."""
        saved = upgrade_policy(cls, th.load(path, map_location="cpu", weights_only=False), path)
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "mirror_map": self.mirror_map.spec if isinstance(self.mirror_map, BuiltinMirrorMap) else self.mirror_map,
            "n_bins": self.n_bins,
            "architecture": asdict(self.architecture),
        }

"""The policy of AMPO and MDPO: a score network, and a Q-critic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_ampo.ampo.critic import ADVANTAGE_GAIN as ADVANTAGE_GAIN
from sb3_ampo.ampo.critic import Critic, DuelingCritic
from sb3_ampo.ampo.defaults import choose_defaults
from sb3_ampo.ampo.joint_critic import JointCritic
from sb3_ampo.ampo.soap import Soap
from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.extractors import NATURE_CNN_MIN_SIDE, GridExtractor, ImageExtractor, is_large_image
from sb3_ampo.common.options import optional_arguments
from sb3_ampo.common.overrides import is_stock, overrides
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.migration import format_in_force
from sb3_ampo.mirror_maps import MirrorMap
from sb3_ampo.parsing import choice, flag, integer, refuse_unknown
from sb3_ampo.spaces.components import Bins
from sb3_ampo.spaces.encoders import encoded_space, make_encoder, update_encoder
from sb3_ampo.spaces.observations import count
from sb3_ampo.spaces.structure import flat_space

CRITICS = {"dueling": DuelingCritic, "joint": JointCritic}
_BIAS_SPREAD = 0.1
_MIN_JOINT_BINS = 5
_MAX_WIDTH = 16_384
_FLAT_EXTRACTORS = (FlattenExtractor, CombinedExtractor)
_FLAT_MODULES = (*_FLAT_EXTRACTORS, nn.Flatten, nn.ModuleDict)
_CONVOLUTIONAL_EXTRACTORS = (NatureCNN, ImageExtractor, GridExtractor)


class AMPOPolicy(ProjectionPolicy):
    """The arguments are those of SB3's ``ActorCriticPolicy``, and:

    :param critic: ``"dueling"``, or for Box actions ``"joint"``
    :param layer_norm: whether the critic's hidden layers are layer-normalised, and a ``GridExtractor``'s last
    :param normalize_observations: whether running statistics standardise vector observations and centre boolean grids.
        None does so unless the extractor is the user's own, which then gets the inputs that PPO would give it.
        For Dict observations it may be a dict, such as ``{"ids": False}``
    :param share_features_extractor: if true, the critic trains the extractor and the scores are fitted on its output
    """

    value_moments: th.Tensor
    convolutional = False
    run_length = 1  # the consecutive steps that a minibatch must keep together
    state_shape: tuple[int, ...] = (0,)  # of the memory

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        mirror_map: str | MirrorMap = "entropy",
        n_bins: Bins = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        ortho_init: bool = True,
        layer_norm: bool = True,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        normalize_observations: bool | dict[str, bool] | None = None,
        optimizer_class: type[th.optim.Optimizer] = Soap,
        optimizer_kwargs: dict[str, Any] | None = None,
        critic: str | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown("policy_kwargs", unknown, optional_arguments([AMPOPolicy]) - {"mirror_map", "n_bins"}, TypeError)
        normalize_images = flag("normalize_images", normalize_images)
        observation_space = flat_space(observation_space)
        defaults = choose_defaults(observation_space, action_space, type(self), format_in_force())
        extractor = features_extractor_class or self._default_extractor(observation_space, normalize_images)
        usual_kwargs = {"layer_norm": layer_norm} if extractor is GridExtractor and format_in_force() >= 2 else {}
        super().__init__(
            observation_space,
            action_space,
            mirror_map,
            n_bins,
            defaults.n_bins,
            features_extractor_class=extractor,
            features_extractor_kwargs=usual_kwargs | dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self.critic_kind = choice("critic", critic or self._default_critic(defaults.critic, net_arch), CRITICS)
        if net_arch is None:
            net_arch = {"pi": list(defaults.score_widths), "vf": list(defaults.critic_widths)}
            if self.features_extractor_class in _CONVOLUTIONAL_EXTRACTORS and not self.recurrent:
                # Those end in a dense layer. A joint critic needs more, in which the state and the action can meet.
                net_arch = {"pi": [], "vf": net_arch["vf"] if self.critic_kind == "joint" else []}
        self.net_arch = _read_net_arch(net_arch)
        if self.critic_kind == "joint" and not (isinstance(action_space, spaces.Box) and self.layout.sizes.min() > 1):
            raise ValueError(f"critic='joint' needs Box actions with two or more values each; got {action_space}")
        self.activation_fn = activation_fn
        self.ortho_init = flag("ortho_init", ortho_init)
        self.layer_norm = flag("layer_norm", layer_norm)
        self.share_features_extractor = flag("share_features_extractor", share_features_extractor)
        self.normalize_observations = self._read_normalization(normalize_observations)
        self._build(lr_schedule)

    @staticmethod
    def _default_extractor(space: spaces.Space, normalize_images: bool) -> type[BaseFeaturesExtractor]:
        return CombinedExtractor if isinstance(space, spaces.Dict) else FlattenExtractor

    def _default_critic(self, preferred: str, net_arch: Any) -> str:
        """A joint critic has no slope to read between few bins, and with no hidden layer it cannot see the state."""
        linear = net_arch is not None and not _read_net_arch(net_arch)["vf"]
        return "dueling" if linear or self.layout.sizes.min() < _MIN_JOINT_BINS else preferred

    def _read_normalization(self, given: Any) -> bool | dict[str, bool]:
        stock = self.features_extractor_class in (*_FLAT_EXTRACTORS, *_CONVOLUTIONAL_EXTRACTORS)
        usual = (stock and not overrides(self, "make_features_extractor")) or self.defaults_format == 1
        if not isinstance(given, dict):
            return usual if given is None else flag("normalize_observations", given)
        keys = getattr(self.observation_space, "spaces", {})
        refuse_unknown("normalize_observations, which takes the observation's keys,", given, keys)
        return {key: flag(f"normalize_observations[{key!r}]", given.get(key, usual)) for key in keys}

    def _build_features(self) -> int:
        """Build what comes before the two networks, and say how many features it gives."""
        own = overrides(self, "make_features_extractor", "critic_features", "score_features")
        flat = self.features_extractor_class in _FLAT_EXTRACTORS and not (own or self.recurrent)
        self.encoder = make_encoder(self.observation_space, self.normalize_images, self.normalize_observations, flat)
        self.features_extractor = self.make_features_extractor()
        self.own_score_extractor = None if self.share_features_extractor else self.make_features_extractor()
        return int(self.features_extractor.features_dim)

    def _build(self, lr_schedule: Schedule) -> None:
        n_features = self._build_features()
        self.score_net = ScaledMlp(n_features, self.layout.n_scores, self.net_arch["pi"], self.activation_fn, layer_norm=False)
        self.score_net.scale.fill_(self.score_unit)
        self.critic: Critic = CRITICS[self.critic_kind](
            n_features, self.layout, self.net_arch["vf"], self.activation_fn, self.layer_norm
        )
        self.register_buffer("value_moments", th.zeros(2, dtype=th.float64))
        if self.ortho_init:
            for module in filter(
                None, (self.features_extractor, self.own_score_extractor, self.score_net.hidden, self.critic.hidden)
            ):
                module.apply(_initialise)
        settings = self.optimizer_kwargs
        if self.optimizer_class in (th.optim.Adam, th.optim.AdamW) and "foreach" not in settings:
            settings = {"fused": True} | settings
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **settings)  # type: ignore[call-arg]

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.features_extractor_class(
            encoded_space(self.observation_space, self.encoder), **self.features_extractor_kwargs
        )

    @property
    def scores_follow_critic(self) -> bool:
        """Whether the critic's fit moves the features that the scores are computed from."""
        return self.share_features_extractor and any(p.requires_grad for p in self.features_extractor.parameters())

    @property
    def features_are_fixed(self) -> bool:
        """Whether features are a plain function of the observation, which one pass can compute for a whole fit."""
        extractors = filter(None, (self.features_extractor, self.own_score_extractor))
        flat = all(type(extractor) in _FLAT_EXTRACTORS and not list(extractor.parameters()) for extractor in extractors)
        return flat and not overrides(self, "critic_features", "score_features")

    @property
    def scores_read_critic_features(self) -> bool:
        """Whether ``scores(obs)`` is ``scores_from(critic_features(obs))``."""
        return (self.share_features_extractor or self.features_are_fixed) and not overrides(self, "scores", "score_features")

    def critic_features(self, obs: PyTorchObs) -> th.Tensor:
        return self.features_extractor(self.encoder(obs))

    def score_features(self, obs: PyTorchObs) -> th.Tensor:
        return self.critic_features(obs) if self.own_score_extractor is None else self.own_score_extractor(self.encoder(obs))

    def scores_from(self, features: th.Tensor) -> th.Tensor:
        return self.score_net.outputs(features).reshape(-1, *self.layout.table_shape)

    def scores(self, obs: PyTorchObs) -> th.Tensor:
        return self.scores_from(self.score_features(obs))

    def critic_from(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """V, and the A of Q = V + Σᵢ (Aᵢ(aᵢ) − πᵢ·Aᵢ), which has the shape of the scores."""
        probabilities = self.project(self.scores_from(features))
        return self.critic.action_values(features, probabilities.detach(), self.rng)

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return self.critic.state_values(self.critic_features(obs), lambda: self.probabilities(obs).detach()).unsqueeze(-1)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """As on PPO's policy: the features, or with an extractor for each network the scores' and the critic's."""
        if features_extractor is not None:
            return features_extractor(self.encoder(obs))
        return (
            self.critic_features(obs)
            if self.share_features_extractor
            else (self.score_features(obs), self.critic_features(obs))
        )

    def over_all(self, function: Callable[[Any], th.Tensor], *batches: Any) -> th.Tensor:
        """A function of observations on every row of these batches, without gradients."""
        return th.cat([in_chunks(function, batch) for batch in batches if count(batch)])

    def update_statistics(self, obs: PyTorchObs) -> None:
        update_encoder(self.encoder, obs)

    def cloning_parameters(self) -> tuple[list[th.Tensor], float]:
        # A convolutional extractor does not stand the rate that small perceptrons need.
        return [weight for weight in self.parameters() if weight.requires_grad], 5e-3 if self.features_are_fixed else 5e-4

    def scorer(self) -> Callable[[Any], np.ndarray]:
        extract, network = self._numpy_features(), self._numpy_scores()
        if extract is None or network is None or not self.features_are_fixed:
            return super().scorer()
        return lambda obs: network(extract(obs))

    def _numpy_features(self) -> Callable[[Any], np.ndarray] | None:
        """The encoder and the extractor in NumPy, if they only flatten, and nobody has changed them."""
        extractor = self.features_extractor
        flat = type(extractor) in _FLAT_EXTRACTORS and all(type(m) in _FLAT_MODULES for m in extractor.modules())
        if not (flat and is_stock(extractor) and is_stock(self.encoder) and self.device.type == "cpu"):
            return None
        encode = numpy_twin(self.encoder).forward
        if isinstance(self.observation_space, spaces.Dict):
            return lambda obs: np.concatenate([leaf.reshape(len(leaf), -1) for leaf in encode(obs).values()], 1)
        return lambda obs: encode(obs).reshape(len(obs), -1)

    def _numpy_scores(self) -> Callable[[np.ndarray], np.ndarray] | None:
        plain = not overrides(self, "scores", "scores_from") and is_stock(self.score_net) and self.device.type == "cpu"
        network, shape = self.score_net.to_numpy() if plain else None, (-1, *self.layout.table_shape)
        return None if network is None else lambda features: network(features).reshape(shape)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in optional_arguments([AMPOPolicy])} | {"critic": self.critic_kind}
        return own | super()._get_constructor_parameters()


class CnnPolicy(AMPOPolicy):
    """NatureCNN for images that it can take, ``GridExtractor`` for smaller ones and for grids."""

    convolutional = True

    @staticmethod
    def _default_extractor(space: spaces.Space, normalize_images: bool) -> type[BaseFeaturesExtractor]:
        shape = space.shape or ()
        if is_image_space(space) and min(shape[1:]) >= NATURE_CNN_MIN_SIDE:
            return NatureCNN
        large = is_large_image(shape)
        if format_in_force() == 1:
            return NatureCNN if large and not normalize_images else GridExtractor
        return ImageExtractor if large else GridExtractor


class MultiInputPolicy(AMPOPolicy):
    """For Dict observations."""

    @staticmethod
    def _default_extractor(space: spaces.Space, normalize_images: bool) -> type[BaseFeaturesExtractor]:
        if not isinstance(space, spaces.Dict):
            raise ValueError(f"MultiInputPolicy needs a Dict observation space; got {space}. Use MlpPolicy or CnnPolicy")
        return CombinedExtractor


MlpPolicy = AMPOPolicy


def _initialise(module: nn.Module) -> None:
    """SB3's orthogonal weights, but random biases: with zero ones, every ReLU is dead on an all-zero observation."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, math.sqrt(2))
        if module.bias is not None:
            nn.init.normal_(module.bias, std=_BIAS_SPREAD)


def _read_net_arch(net_arch: Any) -> dict[str, list[int]]:
    if isinstance(net_arch, list | tuple):
        net_arch = net_arch[0] if net_arch and isinstance(net_arch[0], dict) else {"pi": net_arch, "vf": net_arch}
    if not isinstance(net_arch, dict) or not all(isinstance(widths, list | tuple) for widths in net_arch.values()):
        raise ValueError(f"net_arch must be a list of widths, or a dict of them under 'pi' and 'vf'; got {net_arch!r}")
    refuse_unknown("net_arch", net_arch, ("pi", "vf"))
    return {
        part: [integer("A width in net_arch", width, high=_MAX_WIDTH) for width in net_arch.get(part, [])]
        for part in ("pi", "vf")
    }

"""The policy of AMPO and MDPO: a score network, and a Q-critic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_ampo.ampo import architecture as usual
from sb3_ampo.ampo.architecture import CONVOLUTIONAL_EXTRACTORS, EXTRACTORS, FLAT_EXTRACTORS
from sb3_ampo.ampo.critic import Critic, DuelingCritic
from sb3_ampo.ampo.initialisation import calibrate, initialise, spread_out
from sb3_ampo.ampo.joint_critic import BinnedCritic, GaussianCritic
from sb3_ampo.ampo.soap import Soap
from sb3_ampo.arrays import numpy_twin
from sb3_ampo.common.architecture import Architecture
from sb3_ampo.common.extractors import GridExtractor, normalise_dense_layers
from sb3_ampo.common.options import optional_arguments
from sb3_ampo.common.overrides import is_stock, overrides
from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.learning.fitting import chunk_size, in_chunks
from sb3_ampo.learning.heads import policy_at
from sb3_ampo.learning.heads.gaussian import FIRST_DEVIATION
from sb3_ampo.learning.memory import without_memory
from sb3_ampo.learning.networks import ScaledMlp, absorb
from sb3_ampo.mirror_maps import Entropy, MirrorMap, make_mirror_map
from sb3_ampo.parsing import flag, refuse_unknown
from sb3_ampo.spaces.components import Bins
from sb3_ampo.spaces.encoders import Drift, TableEncoder, adapt_encoder, centre_images, encoded_space, make_encoder
from sb3_ampo.spaces.observations import count, spaced, take
from sb3_ampo.spaces.structure import flat_space

_FLAT_MODULES = (*FLAT_EXTRACTORS, nn.Flatten, nn.ModuleDict)
# A rotation would mix one state's noise into the others. With a short memory, any error of a rare state would get a full step.
_TABLE_OPTIMIZER = {"max_side": 0, "betas": (0.5, 0.9999)}
_FEATURE_METHODS = ("extract_features", "critic_features", "score_features")


class AMPOPolicy(ProjectionPolicy):
    """The arguments are those of SB3's ``ActorCriticPolicy``, and:

    :param critic: ``"dueling"``, or for Box actions ``"joint"``
    :param layer_norm: whether the critic's hidden layers are layer-normalised, and the last layer of a stock CNN
    :param normalize_observations: whether to standardise numbers, and centre images and flags.
        None does so unless the extractor is the user's own, which then gets the inputs that PPO would give it.
        For Dict observations it may be a dict, such as ``{"ids": False}``
    :param share_features_extractor: if true, the critic trains the extractor and the scores are fitted on its output
    :param architecture: a saved model's, in place of the one that the other arguments would give
    """

    value_moments: th.Tensor
    mlp_extractor: Any
    convolutional = False
    run_length = 1  # the consecutive steps that a minibatch must keep together

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        mirror_map: str | MirrorMap = "entropy",
        n_bins: Bins = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | None = None,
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
        architecture: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        known = optional_arguments([AMPOPolicy]) - {"mirror_map", "n_bins", "architecture"}
        refuse_unknown("policy_kwargs", unknown, known, TypeError)
        if overrides(type(self), "_get_action_dist_from_latent"):
            raise TypeError("_get_action_dist_from_latent has no counterpart here: override scores or scores_from instead")
        observation_space, normalize_images = flat_space(observation_space), flag("normalize_images", normalize_images)
        layer_norm = flag("layer_norm", layer_norm)
        if architecture is None:
            on_table = type(make_mirror_map(mirror_map)) is not Entropy or overrides(
                type(self), "probabilities", "project", "choose"
            )
            chosen = usual.choose_head(action_space, n_bins, critic, net_arch, on_table)
            extractor = features_extractor_class or self._default_extractor(observation_space)
            chosen = replace(
                chosen,
                extractor=None if features_extractor_class else extractor.__name__,
                tanh_scores=activation_fn is None,  # if the layers suit it
                extractor_kwargs={"layer_norm": layer_norm} if extractor is GridExtractor else {},
            )
        else:
            chosen = Architecture(**architecture)
        super().__init__(
            observation_space,
            action_space,
            mirror_map,
            n_bins,
            chosen,
            features_extractor_class=features_extractor_class or EXTRACTORS[str(chosen.extractor)],
            features_extractor_kwargs=chosen.extractor_kwargs | dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self.activation_fn: type[nn.Module] = activation_fn or nn.ReLU
        self.ortho_init, self.layer_norm = flag("ortho_init", ortho_init), layer_norm
        self.share_features_extractor = flag("share_features_extractor", share_features_extractor)
        self.normalize_observations = normalize_observations
        if architecture is None:
            self._choose_layers(net_arch)
        self._build(lr_schedule)

    def _choose_layers(self, net_arch: Any) -> None:
        """Complete the architecture with the encoders and the widths."""
        space, extractor, tanh_scores = self.observation_space, self.features_extractor_class, self.architecture.tanh_scores

        def choose(own_extractor: bool) -> None:
            stock = extractor in EXTRACTORS.values() and not own_extractor
            flat = stock and extractor in FLAT_EXTRACTORS
            dense = extractor in CONVOLUTIONAL_EXTRACTORS and not self.recurrent
            widths = (
                usual.default_widths(space, self.architecture, dense) if net_arch is None else usual.read_net_arch(net_arch)
            )
            encoders = usual.choose_encoders(
                space, self.normalize_observations, stock, flat, self.recurrent, self.normalize_images
            )
            if flat and not self.recurrent and net_arch is None and usual.suits_a_table(space, self.architecture):
                widths, encoders = {"pi": [], "vf": []}, {"": "table"}
            self.architecture = replace(
                self.architecture,
                encoders=encoders,
                score_widths=widths["pi"],
                tanh_scores=tanh_scores and flat and not self.recurrent and usual.suits_tanh(encoders, self.architecture),
                critic_widths=widths["vf"],
                normalised_cnn=stock and self.layer_norm,
            )

        choose(overridden := overrides(self, "make_features_extractor"))
        if overridden:  # a trial tells whether it builds anything of its own
            with th.random.fork_rng([]):
                self._build_features()
            choose(type(self.features_extractor) is not extractor)

    def _default_extractor(self, space: spaces.Space) -> type[BaseFeaturesExtractor]:
        return usual.default_extractor(space, self.convolutional)

    def _build_features(self) -> int:
        """Build what comes before the two networks, and say how many features it gives."""
        self.encoder = make_encoder(self.observation_space, self.architecture.encoders)
        self.features_extractor = self.make_features_extractor()
        self.own_score_extractor = None if self.share_features_extractor else self.make_features_extractor()
        for extractor in self._extractors() if self.architecture.normalised_cnn else ():
            normalise_dense_layers(extractor)
        return int(self.features_extractor.features_dim)

    def _extractors(self) -> list[nn.Module]:
        return [extractor for extractor in (self.features_extractor, self.own_score_extractor) if extractor is not None]

    def _build_mlp_extractor(self) -> None:
        """As on PPO's policy, a subclass may set ``mlp_extractor`` here. Each network then reads its own side's output."""

    def _build(self, lr_schedule: Schedule) -> None:
        self.net_arch = {"pi": self.architecture.score_widths, "vf": self.architecture.critic_widths}
        self.features_dim, self.mlp_extractor = self._build_features(), None
        if self.architecture.own_layers:
            self._build_mlp_extractor()
        layout = self.layout
        n_pi, n_vf = (getattr(self.mlp_extractor, f"latent_dim_{side}", self.features_dim) for side in ("pi", "vf"))
        self.score_net = ScaledMlp(n_pi, layout.n_scores, self.net_arch["pi"], self._score_activation(), layer_norm=False)
        if layout.continuous:
            self.score_net.scale = th.ones(layout.n_scores)
            self.score_net.offset[1::2] = math.log(FIRST_DEVIATION)
        else:
            self.score_net.scale.fill_(self.score_unit)
        kind: Any = (
            DuelingCritic if self.architecture.critic == "dueling" else GaussianCritic if layout.continuous else BinnedCritic
        )
        self.critic: Critic = kind(n_vf, layout, self.net_arch["vf"], self.activation_fn, self.layer_norm)
        self.register_buffer("value_moments", th.zeros(2, dtype=th.float64))
        if self.ortho_init:
            for module in filter(None, (*self._extractors(), self.mlp_extractor, self.score_net.hidden, self.critic.hidden)):
                module.apply(initialise)
            if self.architecture.tanh_scores and self.net_arch["pi"]:
                spread_out(self.score_net.first_layer)
        self.optimizer = self.make_optimizer(self, lr_schedule(1))

    def _score_activation(self) -> type[nn.Module]:
        return nn.Tanh if self.architecture.tanh_scores else self.activation_fn

    def _flags(self) -> dict[str, Any]:
        return super()._flags() | {"tanh_scores": self.architecture.tanh_scores}

    def _take_flags(self, flags: dict[str, Any]) -> None:
        """Weights bring their kind of units along, since under the other kind they would fit and mean something else."""
        super()._take_flags(flags)
        self.use_tanh_scores(flags.get("tanh_scores", self.architecture.tanh_scores))

    def use_tanh_scores(self, tanh_scores: bool) -> None:
        if tanh_scores != self.architecture.tanh_scores:
            self.architecture = replace(self.architecture, tanh_scores=tanh_scores)
            for index in range(1, len(self.score_net.hidden), 2):
                self.score_net.hidden[index] = self._score_activation()()

    def make_optimizer(self, network: nn.Module, rate: float) -> th.optim.Optimizer:
        settings = self.optimizer_kwargs
        if self.optimizer_class in (th.optim.Adam, th.optim.AdamW) and "foreach" not in settings:
            settings = {"fused": True} | settings
        if self.optimizer_class is Soap and self.is_table:
            settings = _TABLE_OPTIMIZER | settings
        return self.optimizer_class(network.parameters(), lr=rate, **settings)  # type: ignore[call-arg]

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.features_extractor_class(
            encoded_space(self.observation_space, self.encoder), **self.features_extractor_kwargs
        )

    @property
    def is_table(self) -> bool:
        """Whether both networks hold one entry for each state and choice."""
        return isinstance(self.encoder, TableEncoder)

    @property
    def scores_follow_critic(self) -> bool:
        """Whether the critic's fit moves the features that the scores are computed from."""
        return self.share_features_extractor and any(p.requires_grad for p in self.features_extractor.parameters())

    @property
    def features_are_fixed(self) -> bool:
        """Whether features are a plain function of the observation, which one pass can compute for a whole fit."""
        flat = all(type(extractor) in FLAT_EXTRACTORS and not list(extractor.parameters()) for extractor in self._extractors())
        return flat and not overrides(self, *_FEATURE_METHODS)

    @property
    def scores_read_critic_features(self) -> bool:
        """Whether ``scores(obs)`` is ``scores_from(critic_features(obs))``."""
        return (self.share_features_extractor or self.features_are_fixed) and not overrides(self, "scores", "score_features")

    @property
    def scores_are_stock(self) -> bool:
        """Whether the scores are ``score_net``'s outputs on the critic's features."""
        return self.scores_read_critic_features and self.mlp_extractor is None and not overrides(self, "scores_from")

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """As on PPO's policy: the features, or with an extractor for each network the scores' and the critic's."""
        encoded = self.encoder(obs)
        if features_extractor is None and self.own_score_extractor is not None:
            return self.own_score_extractor(encoded), self.features_extractor(encoded)
        return (self.features_extractor if features_extractor is None else features_extractor)(encoded)

    def _features_of(self, side: int, obs: PyTorchObs) -> th.Tensor:
        """One of the pair that ``extract_features`` gives, without the cost of the other."""
        if self.own_score_extractor is None:
            return self.extract_features(obs)
        if overrides(self, "extract_features"):
            return self.extract_features(obs)[side]
        return self.extract_features(obs, (self.own_score_extractor, self.features_extractor)[side])

    def critic_features(self, obs: PyTorchObs) -> th.Tensor:
        return self._features_of(1, obs)

    def score_features(self, obs: PyTorchObs) -> th.Tensor:
        return self.critic_features(obs) if self.own_score_extractor is None else self._features_of(0, obs)

    def critic_inputs(self, features: th.Tensor) -> th.Tensor:
        return features if self.mlp_extractor is None else self.mlp_extractor.forward_critic(features)

    def scores_from(self, features: th.Tensor) -> th.Tensor:
        inputs = features if self.mlp_extractor is None else self.mlp_extractor.forward_actor(features)
        return self.score_net.outputs(inputs).reshape(-1, *self.layout.table_shape)

    def scores(self, obs: PyTorchObs) -> th.Tensor:
        return self.scores_from(self.score_features(obs))

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        inputs = self.critic_inputs(self.critic_features(obs))
        return self.critic.state_values(inputs, lambda: policy_at(self, self.scores(obs).detach())).unsqueeze(-1)

    @contextmanager
    def in_training(self) -> Iterator[None]:
        self.set_training_mode(True)
        yield
        self.set_training_mode(False)

    def over_all(self, function: Callable[[Any], th.Tensor], *batches: Any) -> th.Tensor:
        """A function of observations on every row of these batches, without gradients."""
        return th.cat([in_chunks(function, batch) for batch in batches if count(batch)])

    @th.no_grad()
    def update_statistics(self, obs: PyTorchObs, *readers: ScaledMlp) -> None:
        """Add a batch to the inputs' statistics, and keep both networks' outputs as they were.

        The layers that read the inputs absorb the change. Where those are not known, the statistics stay as they were
        when the networks began to learn.

        :param readers: other networks on the features, whose outputs are to stay too
        """
        if self.score_net.is_blank and self.critic.is_blank:
            self._adapt(obs)
            self._suit_extractors(without_memory(obs))
        elif self._passes_inputs_on(obs) and (drifts := self._adapt(obs)):
            drift = self._feature_drift(drifts)
            for weight, bias in self._input_layers(self.score_net, self.critic, *readers):
                absorb(weight, bias, drift)

    def _suit_extractors(self, obs: Any) -> None:
        centre_images(self.encoder, obs)
        if self.ortho_init:
            sample = take(obs, spaced(count(obs), chunk_size(obs)))
            calibrate(self._extractors(), lambda: (self.critic_features(sample), self.score_features(sample)))

    def _adapt(self, obs: Any) -> dict[str, Drift]:
        return adapt_encoder(self.encoder, obs)

    def _passes_inputs_on(self, obs: PyTorchObs) -> bool:
        """Whether the first features are the encoder's outputs, laid side by side."""
        if self.mlp_extractor is not None or type(self.features_extractor) not in FLAT_EXTRACTORS:
            return False
        if not overrides(self, *_FEATURE_METHODS):
            return True
        stock = self.features_extractor(self.encoder(obs))
        return all(th.equal(features, stock) for features in (self.critic_features(obs), self.score_features(obs)))

    def _feature_drift(self, drifts: dict[str, Drift]) -> Drift:
        """The drifts side by side. One whose key the observation lacks is for features after the extractor's."""
        ones = {key: th.ones(size, device=self.device) for key, size in self._feature_sizes().items()}
        still = {key: Drift(ratio, 0 * ratio) for key, ratio in ones.items()}
        return Drift(*map(th.cat, zip(*(still | drifts).values(), strict=True)))

    def _feature_sizes(self) -> dict[str, int]:
        """How many of a flat extractor's outputs belong to each key of the observation, in their order."""
        if not isinstance(extractor := self.features_extractor, CombinedExtractor):
            return {"": extractor.features_dim}
        space: Any = encoded_space(self.observation_space, self.encoder)
        return {
            key: getattr(part, "features_dim", 0) or get_flattened_obs_dim(space[key])
            for key, part in extractor.extractors.items()
        }

    def _input_layers(self, *networks: ScaledMlp) -> list[tuple[th.Tensor, th.Tensor]]:
        return [(network.first_layer.weight, network.first_layer.bias) for network in networks]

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
        flat = type(extractor) in FLAT_EXTRACTORS and all(type(m) in _FLAT_MODULES for m in extractor.modules())
        if not (flat and is_stock(extractor) and is_stock(self.encoder) and self.device.type == "cpu"):
            return None
        encode = numpy_twin(self.encoder).forward
        if isinstance(self.observation_space, spaces.Dict):
            return lambda obs: np.concatenate([leaf.reshape(len(leaf), -1) for leaf in encode(obs).values()], 1)
        return lambda obs: encode(obs).reshape(len(obs), -1)

    def _numpy_scores(self) -> Callable[[np.ndarray], np.ndarray] | None:
        plain = self.scores_are_stock and is_stock(self.score_net) and self.device.type == "cpu"
        network, shape = self.score_net.to_numpy() if plain else None, (-1, *self.layout.table_shape)
        return None if network is None else lambda features: network(features).reshape(shape)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in optional_arguments([AMPOPolicy]) - {"critic"}}
        return own | super()._get_constructor_parameters()


class CnnPolicy(AMPOPolicy):
    """NatureCNN for images that it can take, ``GridExtractor`` for smaller ones and for grids."""

    convolutional = True


class MultiInputPolicy(AMPOPolicy):
    """For Dict observations."""

    def _default_extractor(self, space: spaces.Space) -> type[BaseFeaturesExtractor]:
        if not isinstance(space, spaces.Dict):
            raise ValueError(f"MultiInputPolicy needs a Dict observation space; got {space}. Use MlpPolicy or CnnPolicy")
        return CombinedExtractor


MlpPolicy = AMPOPolicy

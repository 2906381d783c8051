"""The default architecture of a neural policy. It follows from the spaces, and from what the user gave."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from sb3_ampo.common.architecture import Architecture
from sb3_ampo.common.extractors import NATURE_CNN_MIN_SIDE, GridExtractor, ImageExtractor, is_large_image
from sb3_ampo.parsing import choice, flag, integer, refuse_unknown
from sb3_ampo.spaces.components import Bins, is_continuous
from sb3_ampo.spaces.encoders import choose_encoder
from sb3_ampo.spaces.observations import keyed_spaces
from sb3_ampo.spaces.structure import named_leaves

FLAT_EXTRACTORS = (FlattenExtractor, CombinedExtractor)
CONVOLUTIONAL_EXTRACTORS = (NatureCNN, ImageExtractor, GridExtractor)
EXTRACTORS = {extractor.__name__: extractor for extractor in (*FLAT_EXTRACTORS, *CONVOLUTIONAL_EXTRACTORS)}
_PICTURE_ENCODERS = {"pairs", "codes", "image", "centred_image", "centred_float"}
MAX_WIDTH = 16_384


def default_extractor(space: spaces.Space, convolutional: bool) -> type:
    shape = space.shape or ()
    if not convolutional:
        return CombinedExtractor if isinstance(space, spaces.Dict) else FlattenExtractor
    if is_image_space(space) and min(shape[1:]) >= NATURE_CNN_MIN_SIDE:
        return NatureCNN
    return ImageExtractor if is_large_image(shape) else GridExtractor


def choose_head(space: spaces.Space, n_bins: Bins, critic: str | None, net_arch: Any, needs_table: bool) -> Architecture:
    """The head and the critic.

    :param needs_table: whether the mirror map, or a method of the user's, works on a table of probabilities
    """
    linear = net_arch is not None and not read_net_arch(net_arch)["vf"]  # it could not let the state and the action meet
    critic = choice("critic", critic or ("joint" if is_continuous(space) and not linear else "dueling"), ("dueling", "joint"))
    if critic == "joint" and not isinstance(space, spaces.Box):
        raise ValueError(f"critic='joint' needs Box actions; got {space}")
    if n_bins is not None or not any(map(is_continuous, named_leaves(space).values())):
        head = "table"
    else:
        head = "gaussian" if is_continuous(space) and critic == "joint" and not needs_table else "interpolated"
    return replace(Architecture.for_actions(space, n_bins, head), critic=critic)


def choose_encoders(
    space: spaces.Space, given: Any, stock: bool, flat: bool, recurrent: bool, normalize_images: bool
) -> dict[str, str]:
    """:param given: ``normalize_observations``
    :param stock: whether the extractor is one that we would choose. The user's own gets the inputs that PPO would give it
    :param flat: whether it only flattens
    """
    leaves = keyed_spaces(space)
    if isinstance(given, dict):
        refuse_unknown("normalize_observations, which takes the observation's keys,", given, getattr(space, "spaces", {}))
        wanted = {key: flag(f"normalize_observations[{key!r}]", given.get(key, stock)) for key in leaves}
    else:
        wanted = dict.fromkeys(leaves, stock if given is None else flag("normalize_observations", given))
    return {key: choose_encoder(leaf, normalize_images, wanted[key], flat, recurrent) for key, leaf in leaves.items()}


def suits_a_table(observation_space: spaces.Space, architecture: Architecture) -> bool:
    """A state's number says nothing of other states, and hidden layers would spread a penalty in most to the few that pay."""
    return isinstance(observation_space, spaces.Discrete) and architecture.critic == "dueling"


def suits_tanh(encoders: dict[str, str], architecture: Architecture) -> bool:
    """A table's scores level off at the bound on their gaps, as tanh units do. But ReLUs learn a picture's patterns better."""
    return architecture.critic == "dueling" and _PICTURE_ENCODERS.isdisjoint(encoders.values())


def default_widths(
    observation_space: spaces.Space, architecture: Architecture, has_hidden_layers: bool
) -> dict[str, list[int]]:
    """They grow with the number of inputs. A joint critic has the most to learn, since the action is among them.

    :param has_hidden_layers: whether what comes before the two networks ends in a dense layer already
    """
    n_inputs, joint = spaces.flatdim(observation_space), architecture.critic == "joint"
    if joint:
        size = (n_inputs + len(architecture.sizes)) / 24
        width = np.clip(128 * min(size**0.25, size**0.15), 64, 256)  # two wide critics take most of an update's time
    else:
        width = np.clip(32 * n_inputs**0.5, 64, 128)
    critic, scores = [8 * round(width / 8)] * 2, [max(8 * round(width / 16), 64)] * 2
    return {"pi": [], "vf": critic if joint else []} if has_hidden_layers else {"pi": scores, "vf": critic}


def read_net_arch(net_arch: Any) -> dict[str, list[int]]:
    if isinstance(net_arch, list | tuple):
        net_arch = net_arch[0] if net_arch and isinstance(net_arch[0], dict) else {"pi": net_arch, "vf": net_arch}
    if not isinstance(net_arch, dict) or not all(isinstance(widths, list | tuple) for widths in net_arch.values()):
        raise ValueError(f"net_arch must be a list of widths, or a dict of them under 'pi' and 'vf'; got {net_arch!r}")
    refuse_unknown("net_arch", net_arch, ("pi", "vf"))
    return {
        part: [integer("A width in net_arch", width, high=MAX_WIDTH) for width in net_arch.get(part, [])]
        for part in ("pi", "vf")
    }

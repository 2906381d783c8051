"""The saved formats' versions, and all that is known of older ones. Each is rewritten as data of the present format."""

import base64
import io
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

from sb3_ampo.common.extractors import channels_first, is_large_image
from sb3_ampo.common.overrides import overrides
from sb3_ampo.learning.settings import LITERAL_SETTINGS
from sb3_ampo.parsing import flag
from sb3_ampo.spaces.components import count_choices
from sb3_ampo.spaces.observations import keyed_spaces, map_leaves
from sb3_ampo.spaces.structure import named_leaves

FORMAT_VERSION = 3
_CLOCKS = {
    "iterations": "_n_iterations",
    "steps_learned": "_steps_learned",
    "cloned_at": "_cloned_at",
    "correction": "_step_correction",
}
_DROPPED = ("_defaults_format", "_iterates", "_n_wild_rewards", "_use_masking", "_last_infos")
_CNNS = ("NatureCNN", "ImageExtractor", "GridExtractor")
_FLAT = ("FlattenExtractor", "CombinedExtractor")


def _is_old(version: int, source: object) -> bool:
    if version > FORMAT_VERSION:
        raise ValueError(f"{source} has format {version}, newer than {FORMAT_VERSION}: upgrade sb3-ampo")
    return version < FORMAT_VERSION


def upgrade_model(
    source: Path | io.BufferedIOBase, fields: dict[str, Any], replaced: dict[str, Any]
) -> Path | io.BufferedIOBase:
    """The saved model, or a copy in the present format.

    :param fields: its fields, with nothing unpickled
    :param replaced: those of them that are not to be unpickled, and their values
    """
    if not _is_old(fields["format_version"], source):
        return source
    data: Any
    states: Any
    data, states, variables = load_from_zip_file(source, custom_objects=replaced | {"_iterates": None}, device="cpu")
    version = data.get("_defaults_format", data["format_version"])  # a model of format 1 kept its shapes when saved again
    arguments = data["policy_kwargs"] | {name: data[name] for name in ("observation_space", "action_space", "n_bins")}
    data["architecture"] = _old_architecture(data["policy_class"], arguments, version)
    clocks = {name: data.pop(old, None) for name, old in _CLOCKS.items()}
    clocks = {"steps_learned": data["num_timesteps"], "cloned_at": -1} | {k: v for k, v in clocks.items() if v is not None}
    clocks = {"iterations": 0, "correction": 1, "peak_advantage": 0} | clocks
    # A clone stood still for 5,000 steps, and its steps grew over 30,000 more.
    cloned_at = clocks.pop("cloned_at")
    clocks["confidence"] = 1 if cloned_at < 0 else np.clip((clocks["steps_learned"] - cloned_at - 5_000) / 30_000, 0, 1)
    states["steps"], data["_pretrained"] = {k: th.tensor(v, dtype=th.float64) for k, v in clocks.items()}, cloned_at >= 0
    _upgrade_weights(states["policy"], data["architecture"], version)
    if "policy.optimizer" in states:
        _upgrade_optimizer(states["policy.optimizer"])
        states["averaging"] = {"lead": _lead(fields.get("_iterates"), states["policy"])}
        if data["advantage_clip"] is None and not data["baseline"]:  # these two stood for the paper's update
            data["curiosity"] = 0.0
            data["settings"] = dict(LITERAL_SETTINGS)
    data = {name: value for name, value in data.items() if name not in _DROPPED} | {"format_version": FORMAT_VERSION}
    save_to_zip_file(upgraded := io.BytesIO(), data, states, variables)
    return upgraded


def upgrade_policy(policy_class: type, saved: dict[str, Any], source: object) -> dict[str, Any]:
    """What ``policy.save`` wrote."""
    if _is_old(version := saved.get("format_version", saved.get("defaults_format", 1)), source):
        saved["data"]["architecture"] = _old_architecture(policy_class, saved["data"], version)
        _upgrade_weights(saved["state_dict"], saved["data"]["architecture"], version)
    return saved


def upgrade_replay(content: dict[str, Any], source: object) -> dict[str, Any]:
    """What ``save_replay_buffer`` wrote. Format 2 kept a list of stretches, and gave recurrent rows a position."""
    if not _is_old(content["format_version"], source):
        return content
    stretches, steps = content["rollouts"], None
    if stretches:
        steps = map_leaves(lambda *parts: None if parts[0] is None else np.concatenate(parts), *stretches)
        for observations in (steps["observations"], steps["final_observations"]):
            if isinstance(observations, dict):
                observations.pop(".position", None)
    ring = {"steps": steps, "horizon": math.inf, "infos": ()}
    return ring | {"spaces": content["spaces"], "logs": {"steps": None}, "episodes": np.zeros(0, np.int64), "units": {}}


def _old_architecture(policy_class: Any, arguments: dict[str, Any], version: int) -> dict[str, Any]:
    """What formats 1 and 2 derived anew at each load."""
    space, actions = arguments["observation_space"], arguments["action_space"]
    neural = hasattr(policy_class, "convolutional")
    defaults = _old_defaults(policy_class, space, actions) if neural and version == 2 else "small"
    sizes = _old_sizes(actions, arguments["n_bins"], 9 if defaults == "joint" else 7, version)
    packed = version == 2 and len(sizes) * max(sizes) > 4 * sum(sizes) and not isinstance(actions, spaces.Box)
    architecture = {"head": "table", "sizes": sizes, "packed": packed}
    if not neural:
        return architecture

    given, images = arguments.get("features_extractor_class"), _flag(arguments.get("normalize_images", True))
    extractor = given.__name__ if given else _old_extractor(policy_class, space, images, version)
    own_class = bool(given) and not given.__module__.startswith(("sb3_ampo.", "stable_baselines3."))
    stock = not (own_class or overrides(policy_class, "make_features_extractor"))
    flat = (
        stock
        and extractor in _FLAT
        and not (policy_class.recurrent or overrides(policy_class, "critic_features", "score_features"))
    )
    normalize, encoders = arguments.get("normalize_observations"), {}
    for key, leaf in keyed_spaces(space).items():
        wanted = normalize.get(key) if isinstance(normalize, dict) else normalize
        encoders[key] = _old_encoder(leaf, images, stock or version == 1 if wanted is None else _flag(wanted), flat, version)

    widths = arguments.get("net_arch")
    if isinstance(widths, list | tuple):
        widths = widths[0] if widths and isinstance(widths[0], dict) else {"pi": widths, "vf": widths}
    joint = defaults == "joint" and min(sizes) >= 5 and (widths is None or bool(widths.get("vf")))
    critic = (arguments.get("critic") or ("joint" if joint else "dueling")).strip().lower()
    if widths is None:
        widths = {
            "pi": [128, 64] if defaults == "rich" else [64, 64],
            "vf": {"small": [64, 64], "rich": [128, 64]}.get(defaults, [128, 128]),
        }
        if extractor in _CNNS and not own_class and not policy_class.recurrent:
            widths = {"pi": [], "vf": widths["vf"] if critic == "joint" else []}
    layer_norm = extractor == "GridExtractor" and not own_class and version == 2
    return architecture | {
        "encoders": encoders,
        "extractor": None if given else extractor,
        "extractor_kwargs": {"layer_norm": arguments.get("layer_norm", True)} if layer_norm else {},
        "own_layers": False,
        "critic": critic,
        "score_widths": [int(float(width)) for width in widths.get("pi", [])],
        "critic_widths": [int(float(width)) for width in widths.get("vf", [])],
    }


def _flag(value: Any) -> bool:
    return flag("A saved flag", value)


def _old_defaults(policy_class: Any, space: spaces.Space, actions: spaces.Space) -> str:
    """Format 2's set of defaults. Those for images had the shapes of "small"."""
    shapes = [leaf.shape or () for leaf in named_leaves(space).values()]
    if policy_class.convolutional or any(
        is_large_image(shape) or (len(shape) == 3 and sorted(shape)[1] >= 64) for shape in shapes
    ):
        return "small"
    if isinstance(actions, spaces.Box) and np.issubdtype(actions.low.dtype, np.floating) and actions.low.size > 1:
        return "joint"
    n_entries = sum(map(math.prod, shapes))
    return "rich" if n_entries >= 256 else "medium" if n_entries >= 8 else "small"


def _old_sizes(actions: spaces.Space, n_bins: Any, default_bins: int, version: int) -> list[int]:
    leaves, sizes = list(named_leaves(actions).values()), []
    n_entries = sum(leaf.low.size for leaf in leaves if isinstance(leaf, spaces.Box))
    counts = iter(np.broadcast_to(np.array(default_bins if n_bins is None else n_bins, float).ravel(), n_entries))
    for leaf in leaves:
        if not isinstance(leaf, spaces.Box):
            sizes += count_choices(leaf)
            continue
        for n_values in np.ravel(leaf.high.astype(float) - leaf.low + 1):
            count, whole = next(counts), version == 2 and not np.issubdtype(leaf.low.dtype, np.floating)
            sizes.append(int(n_values if whole and n_values <= (1024 if n_bins is None else count) else count))
    return sizes


def _old_extractor(policy_class: Any, space: spaces.Space, normalize_images: bool, version: int) -> str:
    shape = space.shape or ()
    if not policy_class.convolutional:
        return "CombinedExtractor" if isinstance(space, spaces.Dict) else "FlattenExtractor"
    if is_image_space(space) and min(shape[1:]) >= 36:
        return "NatureCNN"
    if version == 1:
        return "NatureCNN" if is_large_image(shape) and not normalize_images else "GridExtractor"
    return "ImageExtractor" if is_large_image(shape) else "GridExtractor"


def _old_encoder(space: spaces.Space, normalize_images: bool, standardise: bool, flat: bool, version: int) -> str:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "one_hot"
    shape, image = space.shape or (), normalize_images and is_image_space(space)
    if standardise and len(shape) == 3 and space.dtype == bool:
        n_channels, *sides = channels_first(shape)
        return "pairs" if version == 2 and flat and n_channels <= 12 and min(sides) >= 8 else "grid"
    if standardise and image and version == 2 and shape[0] <= 12 and shape[1] == shape[2] <= 25:
        return "codes"
    if standardise and isinstance(space, spaces.Box) and len(shape) < 3 and space.dtype != bool:
        return "standard"
    return "image" if image else "float"


def _upgrade_weights(state: Any, architecture: dict[str, Any], version: int) -> None:
    if "trained_with_masks" in state:  # format 1 had it among the weights, and read no masks from observations unasked
        state._metadata[""].update(trained_with_masks=bool(state.pop("trained_with_masks")), observation_masks=False)
    if "critic.offset" in state:
        state["critic.origin"] = th.zeros(())
        state._metadata[""]["tanh_scores"] = False
    if "theta" in state:
        state["advantage_size"] = th.zeros((), dtype=th.float64)
    if (inputs := "features.inputs.") + "gain" in state:  # NPG's scaling followed running moments, and now stays
        n_seen, *_ = [state.pop(f"{inputs}moments.{name}") for name in ("n_seen", "mean", "variance", "gain")]
        state[f"{inputs}centred"], state[f"{inputs}settled"] = n_seen.sign(), th.ones_like(state[f"{inputs}gain"])
    for index, (key, kind) in enumerate(architecture.get("encoders", {}).items()):
        prefix = f"encoder.encoders.{index}." if key else "encoder."
        if kind == "standard":  # a clip at 5 deviations, which the next update of the statistics opens
            state[f"{prefix}knee"], state[f"{prefix}tail_slope"] = th.tensor(5.0), th.tensor(0.0)
            state[f"{prefix}fourth_moment"] = 3 * state[f"{prefix}variance"].double() ** 2
        elif kind == "grid" and version == 1:  # every cell was centred
            state[f"{prefix}common_mean"] = state[f"{prefix}mean"].clone()


def _upgrade_optimizer(state: dict[str, Any]) -> None:
    for group in state["param_groups"]:
        if "max_side" in group:  # SOAP's
            group.pop("taper", None)
            group.setdefault("gain", 8.0)


class _IteratesUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return SimpleNamespace if name == "Iterates" else super().find_class(module, name)


def _lead(iterates: dict[str, Any] | None, state: dict[str, th.Tensor]) -> th.Tensor:
    """Format 2 pickled the score network's latest iterate beside its average. See ``Averaging`` for the order."""
    network = {name.removeprefix("score_net."): weight for name, weight in state.items() if name.startswith("score_net.")}
    latest = network
    if iterates is not None:
        saved = _IteratesUnpickler(io.BytesIO(base64.b64decode(iterates[":serialized:"]))).load()
        if all(np.array_equal(saved.average[name], weight) for name, weight in network.items()):
            latest = map_leaves(th.as_tensor, saved.latest)
    names = [name for name in network if name.startswith(("hidden.", "head."))]
    first, second = (
        [w[name].ravel() * (w["scale"] if name.startswith("head.") else 1) for name in names] for w in (latest, network)
    )
    return th.cat(first) - th.cat(second)


def upgrade_record(
    record: dict[str, Any], version: int, read_model: Callable[[], tuple[str, dict[str, Any]]]
) -> dict[str, Any]:
    """The ``run.json`` of a ``train`` folder, with today's fields.

    :param read_model: gives the algorithm and the saved fields of the folder's model
    """
    if version >= 2:
        return record
    algorithm, fields = read_model()
    return record | {"algorithm": algorithm, "timesteps": max(fields["_total_timesteps"], 1)}


_AGENTS_WITHOUT_DIGESTS = ("ampo", "mdpo", "npg")


def upgrade_result(result: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run that ``compare`` stored at ``path``, with today's fields. None stands for what was not recorded."""
    missing: dict[str, Any] = dict.fromkeys(("successes", "greedy_cut", "sampled_cut"))
    if "code" not in result:  # format 1, which kept a label only in the path of the run's logs
        algorithm, seed, key = result["settings"]["algorithm"], result["settings"]["seed"], path.stem.rpartition("-")[2]
        logs = path.parent.parent.glob(f"tensorboard/*/*/seed{seed}-{key}")
        missing["label"] = next((log.parent.name for log in logs), algorithm)
        missing["code"] = {"sb3_ampo": "0.1.0"} if algorithm in _AGENTS_WITHOUT_DIGESTS else {}
    return missing | result


def codes_that_count(algorithm: str, code: dict[str, str]) -> list[dict[str, str]]:
    """The digests under which a run may be stored. Format 1 kept none: its peers are the same today, and our agents not."""
    return [code] if algorithm in _AGENTS_WITHOUT_DIGESTS else [code, {}]

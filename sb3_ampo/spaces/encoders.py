"""Modules from raw observations to what a features extractor expects. They take NumPy arrays too."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ampo.arrays import Array, cast, namespace
from sb3_ampo.common.extractors import channels_first, has_channels_last, is_large_image
from sb3_ampo.features.scaling import RunningMoments, with_log_tails
from sb3_ampo.spaces.observations import categories, keyed_spaces, spaced

MAX_ONE_HOT = 1_000_000
_KNEE = 10.0  # deviations
_NO_KNEE = 1e18
_OFTEN = 0.25
_TABLE_GAIN = 25.0
_IMAGE_REACH = 4.0  # the furthest that a pixel lies from the background, when learning begins
# A square of bytes this small is more often a grid of codes than a picture.
_MAX_CODED_SIDE, _MAX_CODED_CHANNELS, _N_CODES = 25, 12, 12
_PAIR_REACH, _MIN_PAIRED_SIDE, _MAX_PAIRED_CHANNELS = 2, 8, 12


class Drift(NamedTuple):
    """How an encoder's outputs changed with its statistics: the old ones are ``ratio`` × the new ones + ``shift``."""

    ratio: th.Tensor
    shift: th.Tensor


class OneHotEncoder(nn.Module):
    """Unlike SB3's preprocessing, this honours ``start`` and an ``nvec`` of any shape."""

    components: th.Tensor
    levels: th.Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        starts, sizes = categories(space)
        if (n_inputs := sum(sizes.tolist())) > MAX_ONE_HOT:
            raise ValueError(f"The observation space {space} needs {n_inputs:,} one-hot inputs; the limit is {MAX_ONE_HOT:,}")
        self.n_components = len(sizes)
        levels = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
        self.register_buffer("components", th.as_tensor(np.repeat(np.arange(len(sizes)), sizes)), persistent=False)
        self.register_buffer("levels", th.as_tensor(levels), persistent=False)

    def forward(self, observations: Array) -> Array:
        values = cast(observations, "int64").reshape(-1, self.n_components)
        if self.n_components > 1:
            values = values[:, self.components]
        return cast(values == self.levels, "float32")


class TableEncoder(OneHotEncoder):
    """For a network without hidden layers. An entry moves only with its own state's rows, so it has to move further."""

    def forward(self, observations: Array) -> Array:
        return super().forward(observations) * _TABLE_GAIN


class FloatEncoder(nn.Module):
    def __init__(self, shape: tuple[int, ...], divisor: float) -> None:
        super().__init__()
        self.shape, self.divisor = shape or (1,), divisor

    def forward(self, observations: Array) -> Array:
        values = cast(observations, "float32").reshape(-1, *self.shape)
        return values if self.divisor == 1 else values / self.divisor


class ImageEncoder(FloatEncoder):
    """An image less its background, in units of what moves. Both are measured when learning begins.

    With the background in, a unit is on or off for all states alike. Most are pushed off for good before they find what moves.
    """

    background: th.Tensor
    gain: th.Tensor

    def __init__(self, shape: tuple[int, ...], divisor: float) -> None:
        super().__init__(shape, divisor)
        self.register_buffer("background", th.zeros(shape))
        self.register_buffer("gain", th.ones((1, 1, shape[2]) if has_channels_last(shape) else (shape[0], 1, 1)))

    def centre(self, observations: th.Tensor) -> None:
        """The channels share a unit, but for those whose values are all smaller than it, as colours are beside depths."""
        images = super().forward(observations[spaced(len(observations))])
        self.background.copy_(images.mean(0))
        sizes = images.abs().amax(0).amax((0, 1) if has_channels_last(self.shape) else (1, 2), keepdim=True)
        moves = (images != images[0]).any()
        unit = ((images - self.background) if moves else images).abs().max().item() or 1.0
        self.gain.copy_(_IMAGE_REACH / sizes.clamp(max=unit).where(sizes > 0, unit))

    def forward(self, observations: Array) -> Array:
        return (super().forward(observations) - self.background) * self.gain


class StandardisingEncoder(RunningMoments):
    """Beyond ``knee`` deviations the output grows as a logarithm.

    A rare signal has a tiny deviation, in which its values would all be so large that a normalised layer saw only their sign.
    So the deviation is at least what a Gaussian with the same fourth moment has.
    """

    knee: th.Tensor
    tail_slope: th.Tensor
    fourth_moment: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("knee", th.tensor(_NO_KNEE))  # until there is a deviation to count in
        self.register_buffer("tail_slope", th.ones(()))
        self.register_buffer("fourth_moment", th.zeros(shape, dtype=th.float64))

    def forward(self, observations: Array) -> Array:
        return self._compress(self.standardise(observations))

    def _compress(self, values: Array) -> Array:
        return with_log_tails(values, self.knee, self.tail_slope)

    def adapt(self, observations: th.Tensor) -> Drift:
        mean, gain = self.mean.clone(), self.gain.clone()
        farthest = self.standardise(observations).abs().amax(0).clamp(1, _NO_KNEE)
        secant = self._compress(farthest) / farthest
        batch = self.update(observations)
        self.fourth_moment.lerp_(((batch - self.mean) ** 4).mean(0), len(batch) / self.n_seen.item())
        self.gain.copy_(self.gain.minimum((self.fourth_moment.clamp(min=0) / 3) ** -0.25))
        self.knee.fill_(_KNEE)
        self.tail_slope.fill_(1)
        # Where the old output was compressed, the network never had the slope that a plain ratio would give it.
        ratio = gain / self.gain
        ratio = (ratio * secant).maximum(ratio.clamp(max=1))
        return Drift(ratio.ravel(), ((self.mean - mean) * self.gain * ratio).ravel())


class GridEncoder(RunningMoments):
    """Centres only the cells that are often lit.

    A rare cell stays exactly 0. Centred, it would get a tiny gradient at every step, which Adam blows up into a drift.
    """

    common_mean: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("common_mean", th.zeros(shape))

    def cells(self, observations: Array) -> Array:
        return observations

    def _without_outliers(self, batch: th.Tensor) -> th.Tensor:
        return batch

    def adapt(self, observations: th.Tensor) -> Drift:
        before = self.common_mean.clone()
        self.update(self.cells(observations))
        self.common_mean.copy_(self.mean.minimum(2 * (self.mean - _OFTEN)).clamp(min=0))
        return Drift(th.ones_like(before).ravel(), (self.common_mean - before).ravel())

    def forward(self, observations: Array) -> Array:
        return cast(self.cells(observations), "float32").reshape(-1, *self.shape) - self.common_mean


class CategoryEncoder(GridEncoder):
    """One-hot inputs, centred like a grid's cells: on a board, most entries have the same value in most states."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        one_hot = OneHotEncoder(space)
        super().__init__(tuple(one_hot.levels.shape))
        self.one_hot = one_hot

    def cells(self, observations: Array) -> Array:
        return self.one_hot.forward(observations)


class CodeEncoder(GridEncoder):
    """Each channel of a small image as one plane for each low value, which may be a code, and one of its brightness."""

    codes: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__((shape[0] * (_N_CODES + 1), *shape[1:]))
        self.n_channels = shape[0]
        self.register_buffer("codes", th.arange(_N_CODES).float().reshape(-1, 1, 1), persistent=False)

    def cells(self, observations: Array) -> Array:
        values = cast(observations, "float32").reshape(-1, self.n_channels, 1, *self.shape[1:])
        return namespace(values).concatenate([cast(values == self.codes, "float32"), values / 255], axis=2)


class PairEncoder(GridEncoder):
    """A boolean grid's cells, and flags for "somewhere, channel i is lit at this offset from channel j" (Liang et al., 2016).

    Without them, a perceptron has to learn what a near miss means at each place anew.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        n_channels, height, width = channels_first(shape)
        # With blank columns after each row, an offset is a shift along the flattened grid. Its opposite only swaps i and j.
        stride, steps = width + _PAIR_REACH, range(-_PAIR_REACH, _PAIR_REACH + 1)
        shifts = [shift for down in steps for right in steps if (shift := down * stride + right) >= 0]
        super().__init__((math.prod(shape) + len(shifts) * n_channels**2,))
        self.grid_shape, self.shifts, self.n_places = shape, shifts, height * stride

    def cells(self, observations: Array) -> Array:
        xp, grids = namespace(observations), cast(observations, "float32").reshape(-1, *self.grid_shape)
        rows = grids if has_channels_last(self.grid_shape) else xp.moveaxis(grids, 1, 3)
        padded = xp.concatenate([rows, 0 * rows[:, :, :_PAIR_REACH]], axis=2).reshape(-1, self.n_places, rows.shape[3])
        planes = xp.moveaxis(padded, 1, 2)
        counts = [planes[:, :, shift:] @ padded[:, : self.n_places - shift] for shift in self.shifts]
        parts = [grids, *counts]
        return xp.concatenate([part.reshape(-1, math.prod(part.shape[1:])) for part in parts], axis=1) > 0


class DictEncoder(nn.Module):
    def __init__(self, encoders: dict[str, nn.Module]) -> None:
        super().__init__()
        self.names = list(encoders)  # a ModuleDict refuses keys with a dot
        self.encoders = nn.ModuleList(encoders.values())

    def forward(self, observations: dict[str, Array]) -> dict[str, Array]:
        # By attribute, which is how a `numpy_twin` holds its children.
        return {name: getattr(self.encoders, str(index))(observations[name]) for index, name in enumerate(self.names)}


def choose_encoder(space: spaces.Space, normalize_images: bool, standardise: bool, flat: bool, recurrent: bool) -> str:
    """The kind of encoder for a plain space.

    :param standardise: whether to do more than PPO's preprocessing does
    :param flat: whether the extractor only flattens the output, which may then have any shape
    """
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "categories" if standardise and isinstance(space, spaces.MultiDiscrete) else "one_hot"
    shape, image = space.shape or (), normalize_images and is_image_space(space)
    if not standardise:
        return "image" if image else "float"
    if _is_boolean(space):
        return "pairs" if flat and not recurrent and len(shape) == 3 and _suits_pairs(shape) else "grid"
    if image:
        coded = shape[0] <= _MAX_CODED_CHANNELS and shape[1] == shape[2] <= _MAX_CODED_SIDE
        return "codes" if coded else "centred_image"
    # A convolution needs one unit for all places. So does a picture, or the faint noise in its still parts would be blown up.
    return "centred_float" if is_large_image(shape) or (len(shape) == 3 and not flat) else "standard"


def _suits_pairs(shape: tuple[int, ...]) -> bool:
    n_channels, *sides = channels_first(shape)
    return n_channels <= _MAX_PAIRED_CHANNELS and min(sides) >= _MIN_PAIRED_SIDE


def _is_boolean(space: Any) -> bool:
    if isinstance(space, spaces.MultiBinary):
        return True
    return space.dtype.kind != "f" and space.low.min() >= 0 and space.high.max() <= 1


def make_encoder(space: spaces.Space, kinds: dict[str, str]) -> nn.Module:
    """:param kinds: what ``choose_encoder`` gave for each of the ``keyed_spaces``"""
    encoders = {key: _make_one(leaf, kinds[key]) for key, leaf in keyed_spaces(space).items()}
    return DictEncoder(encoders) if isinstance(space, spaces.Dict) else encoders[""]


def _make_one(space: Any, kind: str) -> nn.Module:
    if categorical := {"one_hot": OneHotEncoder, "table": TableEncoder, "categories": CategoryEncoder}.get(kind):
        return categorical(space)
    if kind.endswith(("image", "float")):
        encoder = ImageEncoder if kind.startswith("centred") else FloatEncoder
        return encoder(space.shape, 255.0 if kind.endswith("image") else 1.0)
    adaptive = {"standard": StandardisingEncoder, "grid": GridEncoder, "codes": CodeEncoder, "pairs": PairEncoder}
    return adaptive[kind](space.shape or (1,))


def encoded_space(space: spaces.Space, encoder: nn.Module) -> spaces.Space:
    """The space as extractors see it. SB3's cannot size a MultiDiscrete of more than one dimension."""
    if isinstance(space, spaces.Dict) and isinstance(encoder, DictEncoder):
        leaves = zip(encoder.names, encoder.encoders, strict=True)
        return spaces.Dict([(key, encoded_space(space[key], leaf)) for key, leaf in leaves])
    if isinstance(encoder, CodeEncoder | PairEncoder):
        return spaces.Box(0, 1, encoder.shape)
    return spaces.MultiDiscrete(space.nvec.ravel()) if isinstance(space, spaces.MultiDiscrete) else space


def _leaves(encoder: nn.Module, observations: Any) -> list[tuple[str, nn.Module, Any]]:
    """Each key, its encoder and its part of the batch."""
    if isinstance(encoder, DictEncoder):
        return [(key, leaf, observations[key]) for key, leaf in zip(encoder.names, encoder.encoders, strict=True)]
    return [("", encoder, observations)]


def adapt_encoder(encoder: nn.Module, observations: Any) -> dict[str, Drift]:
    """Add a batch to the running statistics, and say how each key's outputs moved, where the encoder keeps any."""
    leaves = _leaves(encoder, observations)
    return {key: leaf.adapt(batch) for key, leaf, batch in leaves if isinstance(leaf, StandardisingEncoder | GridEncoder)}


def centre_images(encoder: nn.Module, observations: Any) -> None:
    """A convolution cannot absorb the change, so this is only for networks that have learned nothing."""
    for _, leaf, batch in _leaves(encoder, observations):
        if isinstance(leaf, ImageEncoder):
            leaf.centre(batch)


def total_variance(encoder: nn.Module) -> float:
    """Of the outputs that have running statistics. A standardised number adds up to 1, and a grid's cell up to ¼."""
    standardised = [part.variance * part.gain**2 for part in encoder.modules() if isinstance(part, StandardisingEncoder)]
    cells = [part.variance for part in encoder.modules() if isinstance(part, GridEncoder)]
    return sum(variance.sum().item() for variance in standardised + cells)

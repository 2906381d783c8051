"""The built-in state features, and the strings that name them. Each has a norm near 1, so one ridge suits all."""

import itertools
import math
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ampo.arrays import Array, cast, namespace
from sb3_ampo.features.base import Active, Features, StateFeatures
from sb3_ampo.features.inputs import Flatten, UnitBox, bounds, is_finite
from sb3_ampo.parsing import integer, number, split_choice

MAX_DENSE_FEATURES = 50_000
MAX_WEIGHTS = 50_000_000
_DEFAULT_ONE_HOT_STATES = 4096
_DEFAULT_RFF_DIMENSIONS = 32
# An entry that hardly varies at first must not dwarf the others when it does.
_LARGEST_ZOOM = 5.0


class BuiltinFeatures(StateFeatures):
    """Features that run on NumPy arrays too, through ``numpy_twin``."""

    def __init__(self, spec: str, n_features: int, n_scores: int, dense: bool) -> None:
        limit = min(MAX_DENSE_FEATURES * n_scores, MAX_WEIGHTS) if dense else MAX_WEIGHTS
        if (d := n_features * n_scores) > limit:
            size = f"{d:,}" if d < 10**30 else f"about 10^{math.log10(d):.0f}"
            raise ValueError(f"features={spec!r} would have d = {size} on these spaces; the limit is {limit:,}")
        super().__init__(n_features)


class OneHot(BuiltinFeatures):
    """One feature for each distinct observation, which makes the policy a table."""

    low: th.Tensor
    high: th.Tensor
    strides: th.Tensor

    def __init__(self, space: spaces.Space, n_scores: int) -> None:
        if not is_finite(space):
            raise ValueError(f"features='one_hot' needs discrete observations; got {space}. Try 'rff:256' or 'tiles:8,8'")
        low, high = bounds(space)
        super().__init__("one_hot", _count_states(space), n_scores, dense=False)
        self.flatten = Flatten(space, "int64")
        sizes = (high - low + 1).astype(np.int64)
        self.register_buffer("low", th.as_tensor(low).long(), persistent=False)
        self.register_buffer("high", th.as_tensor(high).long(), persistent=False)
        self.register_buffer("strides", th.as_tensor(np.cumprod(sizes) // sizes), persistent=False)
        self.unrounded = Flatten(space, "float64")

    def adapt(self, observations: Any) -> bool:
        values = self.unrounded(observations)
        if not (values == values.round().clamp(self.low, self.high)).all():
            raise ValueError("features='one_hot' needs whole observations within the space, and a wrapper has changed them")
        return False

    def forward(self, observations: Any) -> Active:
        return Active(((self.flatten.forward(observations) - self.low) * self.strides).sum(1)[:, None], 1.0)


class ScaledFeatures(BuiltinFeatures):
    def __init__(self, spec: str, inputs: UnitBox, n_features: int, n_scores: int, dense: bool = True) -> None:
        super().__init__(spec, n_features, n_scores, dense)
        self.inputs = inputs

    def adapt(self, observations: Any) -> bool:
        return self.inputs.adapt(observations)


class Linear(ScaledFeatures):
    """The scaled observation and a constant."""

    def __init__(self, inputs: UnitBox, n_scores: int) -> None:
        super().__init__("linear", inputs, inputs.size + 1, n_scores)

    def forward(self, observations: Any) -> Array:
        x = self.inputs.forward(observations)
        return namespace(x).concatenate([x / math.sqrt(self.inputs.size), x[:, :1] * 0 + 1], axis=1)


class Fourier(ScaledFeatures):
    """cos(π c·x) for x in [0, 1] and every c in {0..order}ⁿ, damped by |c| (Konidaris et al., 2011)."""

    frequencies: th.Tensor
    amplitudes: th.Tensor

    def __init__(self, inputs: UnitBox, n_scores: int, order: int) -> None:
        super().__init__(f"fourier:{order}", inputs, (order + 1) ** inputs.size, n_scores)
        orders = th.tensor(list(itertools.product(range(order + 1), repeat=inputs.size)), dtype=th.float32)
        amplitudes = 1 / orders.norm(dim=1).clamp(min=1)
        self.register_buffer("frequencies", (math.pi / 2 * orders).T.contiguous(), persistent=False)
        self.register_buffer("amplitudes", amplitudes / amplitudes.norm(), persistent=False)

    def forward(self, observations: Any) -> Array:
        x = self.inputs.confined(observations)
        return namespace(x).cos((x + 1) @ self.frequencies) * self.amplitudes


class RandomFourier(ScaledFeatures):
    """cos(ω·x + b) at random ω and b. The ω span scales from 0 to twice ``frequency``, so the first is a constant."""

    frequencies: th.Tensor
    phases: th.Tensor

    def __init__(self, inputs: UnitBox, n_scores: int, n_features: int, frequency: float) -> None:
        super().__init__(f"rff:{n_features}", inputs, n_features, n_scores)
        if inputs.size * n_features > MAX_WEIGHTS:
            raise ValueError(
                f"features='rff:{n_features}' needs {inputs.size * n_features:,} draws; the limit is {MAX_WEIGHTS:,}"
            )
        scales = th.linspace(0, 2 * frequency / math.sqrt(inputs.size), n_features)
        self.amplitude = math.sqrt(2 / n_features)
        self.register_buffer("frequencies", th.randn(inputs.size, n_features) * scales)
        self.register_buffer("phases", 2 * math.pi * th.rand(1, n_features) * (scales > 0))

    def forward(self, observations: Any) -> Array:
        x = self.inputs.forward(observations)
        return namespace(x).cos(x @ self.frequencies + self.phases) * self.amplitude


class Tiles(ScaledFeatures):
    """``n_tilings`` shifted grids of ``n_tiles`` tiles per dimension, with one tile active in each."""

    shifts: th.Tensor
    strides: th.Tensor
    first_tiles: th.Tensor

    def __init__(self, inputs: UnitBox, n_scores: int, n_tilings: int, n_tiles: int) -> None:
        per_tiling = (n_tiles + 1) ** inputs.size  # a shifted grid needs one more tile to cover the range
        super().__init__(f"tiles:{n_tilings},{n_tiles}", inputs, n_tilings * per_tiling, n_scores, dense=False)
        self.n_tiles, self.value = n_tiles, 1 / math.sqrt(n_tilings)
        # Shifts by odd multiples keep the grids from lining up along the diagonal.
        shifts = th.arange(n_tilings)[:, None] * (2 * th.arange(inputs.size) + 1) % n_tilings / n_tilings
        self.register_buffer("shifts", shifts, persistent=False)
        self.register_buffer("strides", (n_tiles + 1) ** th.arange(inputs.size), persistent=False)
        self.register_buffer("first_tiles", per_tiling * th.arange(n_tilings), persistent=False)

    def forward(self, observations: Any) -> Active:
        position = (self.inputs.confined(observations)[:, None] + 1) * (self.n_tiles / 2) + self.shifts
        return Active((cast(position, "int64") * self.strides).sum(2) + self.first_tiles, self.value)


def _count_states(space: spaces.Space) -> int:
    return math.prod(int(high - low) + 1 for low, high in zip(*bounds(space), strict=True))


def default_features(space: spaces.Space, rescaled: bool = False) -> str:
    """:param rescaled: whether a wrapper turns whole numbers into fractions, whatever the space says"""
    countable = is_finite(space) and not rescaled and _count_states(space) <= _DEFAULT_ONE_HOT_STATES
    if isinstance(space, spaces.Discrete) or countable:
        return "one_hot"
    return "zoomed_rff:512" if len(bounds(space)[0]) <= _DEFAULT_RFF_DIMENSIONS else "linear"


def is_table(spec: str | Features | None) -> bool:
    return isinstance(spec, OneHot) or (isinstance(spec, str) and split_choice(spec)[0] in ("one_hot", "onehot"))


def make_features(
    spec: str | Features | None, space: spaces.Space, n_scores: int = 1, adaptive: bool = True, compress: bool = True
) -> Features:
    """Build the features that ``spec`` names, or copy the user's own. None chooses by the space.

    :param n_scores: the number of actions, by which d multiplies
    :param adaptive: whether unbounded entries are scaled by what is seen of them, or left as they are
    :param compress: see ``UnitBox``
    """
    if isinstance(spec, Features):
        return deepcopy(spec)
    spec = default_features(space) if spec is None else spec
    unit_box = partial(UnitBox, space, adaptive, compress=compress)
    match split_choice(spec) if isinstance(spec, str) else None:
        case (_, []) if is_table(spec):
            return OneHot(space, n_scores)
        case ("linear", []):
            return Linear(unit_box(), n_scores)
        case ("fourier", [order]):
            return Fourier(unit_box(), n_scores, integer("The order in features 'fourier:order'", order))
        case ("rff" | "zoomed_rff" as name, [size, *rest]) if len(rest) < 2:
            frequency = number("The frequency in features 'rff:n,frequency'", rest[0] if rest else 2.0, above=True)
            inputs = unit_box(None if name == "rff" else _LARGEST_ZOOM)
            return RandomFourier(inputs, n_scores, integer("n in features 'rff:n'", size), frequency)
        case ("tiles", [*counts]) if len(counts) < 3:
            n_tilings, n_tiles = (integer("Each number in features 'tiles:…'", n, high=1024) for n in [*counts, 8, 8][:2])
            return Tiles(unit_box(), n_scores, n_tilings, n_tiles)
    raise ValueError(
        "features must be 'one_hot', 'linear', 'fourier:order', 'rff:n[,frequency]', 'zoomed_rff:n[,frequency]', "
        f"'tiles[:n_tilings[,n_tiles]]', or a StateFeatures or JointFeatures object; got {spec!r}"
    )

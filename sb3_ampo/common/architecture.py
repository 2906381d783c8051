"""What decides the shapes of a policy's weights, and the meaning of its outputs."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.box import BoxLayout
from sb3_ampo.spaces.components import Bins, count_choices, needs_packing


@dataclass(frozen=True)
class Architecture:
    """Plain data, resolved when a model is made and saved with it, so that a later change of defaults cannot reach it."""

    head: str  # "table"; "interpolated", whose greedy Box actions may lie between bins; or "gaussian"
    sizes: list[int]  # the choices of each action component
    packed: bool  # see `ActionLayout`
    encoders: dict[str, str] = field(default_factory=dict)  # a kind for each key of the observation, or for ""
    # The rest is for neural policies.
    extractor: str | None = None  # the name of a stock one; None for the user's
    extractor_kwargs: dict[str, Any] = field(default_factory=dict)  # beneath the user's
    normalised_cnn: bool = False  # whether a NatureCNN's dense layer has a layer norm
    own_layers: bool = True  # whether a subclass's `_build_mlp_extractor` is called
    critic: str | None = None
    score_widths: list[int] = field(default_factory=list)
    tanh_scores: bool = False  # whether the score network has tanh units, whatever the critic has
    critic_widths: list[int] = field(default_factory=list)
    # With memory:
    n_changes: int = 0  # the entries of an observation whose change since the last step is a feature
    n_recalled: int | None = None  # the LSTM's outputs that are features; None for all
    recalled_size: float = 1.0  # their root mean square

    @classmethod
    def for_actions(cls, space: spaces.Space, n_bins: Bins, head: str = "table") -> "Architecture":
        sizes = count_choices(space, n_bins)
        return cls(head, sizes, needs_packing(space, sizes))

    def layout(self, space: Any) -> ActionLayout:
        if self.head == "gaussian":
            return BoxLayout(space, self.sizes)
        return ActionLayout(space, self.sizes, self.packed, interpolated=self.head == "interpolated")

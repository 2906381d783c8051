"""How far each measured entry of an observation has moved since the step before.

A hidden velocity is a small difference of two large numbers, which an LSTM is slow to find. So it is computed outright.
"""

import math
from typing import Any

from gymnasium import spaces

from sb3_ampo.arrays import Array, cast, namespace
from sb3_ampo.spaces.encoders import StandardisingEncoder
from sb3_ampo.spaces.observations import keyed_spaces


def measured_sizes(space: spaces.Space, encoders: dict[str, str]) -> dict[str, int]:
    """The entries under each key that holds measurements, and not codes, flags or pixels."""
    return {key: math.prod(leaf.shape or ()) for key, leaf in keyed_spaces(space).items() if encoders[key] == "standard"}


class Changes(StandardisingEncoder):
    """It standardises the changes, and keeps the last readings in a note at the end of the policy's state.

    A note is a 1, the readings, and padding. The zeros of an episode's first state thus say that there are none.
    Readings are as the env gave them, since a drift of the inputs' statistics would pass for a change.
    """

    def __init__(self, sizes: dict[str, int], n_entries: int, n_layers: int) -> None:
        super().__init__((n_entries,))
        self.sizes, self.note_shape = sizes, (2, n_layers, math.ceil((1 + n_entries) / (2 * n_layers)))

    def readings(self, obs: Any) -> Array:
        leaves = [cast(obs[key] if isinstance(obs, dict) else obs, "float32").reshape(-1, n) for key, n in self.sizes.items()]
        return namespace(leaves[0]).concatenate(leaves, axis=1)[:, : self.shape[0]]

    def note(self, readings: Array) -> Array:
        xp, n_blanks = namespace(readings), math.prod(self.note_shape) - 1 - self.shape[0]
        ones = xp.ones_like(readings[:, :1])
        return xp.concatenate([ones, readings, *[0 * ones] * n_blanks], axis=1).reshape(-1, *self.note_shape)

    def since(self, states: Array, readings: Array) -> Array:
        notes = states[..., -self.note_shape[-1] :].reshape(-1, math.prod(self.note_shape))
        return (readings - notes[:, 1 : 1 + self.shape[0]]) * cast(notes[:, :1] == 1, "float32")

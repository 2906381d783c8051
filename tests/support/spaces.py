"""Spaces of every kind."""

import numpy as np
from gymnasium import spaces

NESTED = spaces.Dict(
    tool=spaces.Discrete(3, start=1),
    arm=spaces.Tuple([spaces.Box(-2, 2, (1, 2)), spaces.MultiBinary(2), spaces.Dict(gears=spaces.MultiDiscrete([2, 4]))]),
)


ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([10, 5, 5]),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -2], [0, 5]], dtype=np.int32),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.float32([-2, 0.1]), np.float32([2, 0.7])),
    spaces.Box(-1, 1, (2, 1), np.float64),
    spaces.Box(0, 20, (1,), np.int64),
]

"""Games without masks, in which an illegal move changes nothing."""

from itertools import groupby
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Board(gym.Env):
    """The observation is ``cells``, which ``deal`` sets up and ``play`` changes."""

    cells: np.ndarray

    def __init__(self, n_cells: int, n_moves: int) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 16, (n_cells,)), spaces.Discrete(n_moves)

    def deal(self) -> np.ndarray:
        raise NotImplementedError

    def play(self, move: int) -> tuple[float, Any]:
        """The reward, and whether the game is over."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cells = self.deal()
        return self.cells.astype(np.float32).ravel(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, over = self.play(int(action))
        return self.cells.astype(np.float32).ravel(), float(reward), bool(over), False, {}


class Mines(Board):
    """Minesweeper on 4×4 cells with two mines. Each cell that is opened pays 1, and a mine costs 1."""

    def __init__(self) -> None:
        super().__init__(16, 16)

    def deal(self) -> np.ndarray:
        self.mines = self.np_random.permutation(16).reshape(4, 4) < 2
        return np.full((4, 4), -1)

    def play(self, move: int) -> tuple[float, Any]:
        row, column = divmod(move, 4)
        if self.cells[row, column] >= 0 or self.mines[row, column]:
            return -int(self.mines[row, column]), self.mines[row, column]
        self.cells[row, column] = self.mines[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].sum()
        return 1, (self.cells >= 0).sum() == 14


class Tiles(Board):
    """2048 on 3×3 cells, which hold the tiles' logarithms. A merge pays the new tile."""

    def __init__(self) -> None:
        super().__init__(9, 4)

    def deal(self) -> np.ndarray:
        return self._with_a_new_tile(np.zeros((3, 3), int))

    def play(self, move: int) -> tuple[float, Any]:
        cells, reward = self._slid(move)
        if (cells != self.cells).any():
            self.cells = self._with_a_new_tile(cells)
        return reward, self.cells.all() and not any(self._slid(way)[1] for way in (0, 1))

    def _with_a_new_tile(self, cells: np.ndarray) -> np.ndarray:
        cells.flat[self.np_random.choice(np.flatnonzero(cells == 0))] = 1
        return cells

    def _slid(self, way: int) -> tuple[np.ndarray, int]:
        rows, reward = [], 0
        for row in np.rot90(self.cells, way).tolist():
            merged = []
            for tile, run in groupby(filter(None, row)):
                pairs, single = divmod(len(list(run)), 2)
                merged += [tile + 1] * pairs + [tile] * single
                reward += pairs * 2 ** (tile + 1)
            rows.append((merged + [0] * 3)[:3])
        return np.rot90(np.array(rows), -way).copy(), reward


class Rooms(Board):
    """Four rooms, with the places of a walker and a goal as the observation. The goal pays 1, and other steps cost 0.01."""

    MOVES, DOORS = ((1, 0), (0, 1), (-1, 0), (0, -1)), ((4, 1), (4, 7), (2, 4), (6, 4))

    def __init__(self) -> None:
        super().__init__(4, 4)
        self.floor = [place for place in np.ndindex(9, 9) if 4 not in place or place in self.DOORS]

    def deal(self) -> np.ndarray:
        return self.np_random.choice(self.floor, 2, replace=False)

    def play(self, move: int) -> tuple[float, Any]:
        if (place := tuple(self.cells[0] + self.MOVES[move])) in self.floor:
            self.cells[0] = place
        arrived = (self.cells[0] == self.cells[1]).all()
        return 1 if arrived else -0.01, arrived


class Colouring(Board):
    """Give each of 6 places in a ring one of 3 colours, but none of its neighbours'. It pays a worth that the game draws."""

    def __init__(self) -> None:
        super().__init__(21, 18)

    def deal(self) -> np.ndarray:
        return np.vstack([np.zeros((6, 3)), self.np_random.random(3)])

    def play(self, move: int) -> tuple[float, Any]:
        (place, colour), ring = divmod(move, 3), self.cells[:6]
        if ring[place].any() or ring[place - 1, colour] or ring[(place + 1) % 6, colour]:
            return 0, False
        ring[place, colour] = 1
        return self.cells[6, colour], ring.sum() == 6


class Connect(Board):
    """Three in a row on 4×4 cells, which fill from the bottom, against random moves. A win pays 1, and a loss costs 1."""

    def __init__(self) -> None:
        super().__init__(16, 4)

    def deal(self) -> np.ndarray:
        self.cells = np.zeros((4, 4), int)
        for player in (-1, 1, -1):
            self._drop(player, self.np_random.integers(4))
        return self.cells

    def play(self, move: int) -> tuple[float, Any]:
        if self.cells[move].all():
            return 0, False
        if self._drop(1, move):
            return 1, True
        lost = not self.cells.all() and self._drop(-1, self.np_random.choice(np.flatnonzero(~self.cells.all(1))))
        return -int(lost), lost or self.cells.all()

    def _drop(self, player: int, column: Any) -> bool:
        """Whether it wins."""
        self.cells[column, np.count_nonzero(self.cells[column])] = player
        squares = np.lib.stride_tricks.sliding_window_view(self.cells * player, (3, 3)).reshape(-1, 3, 3)
        lines = squares.sum(1), squares.sum(2), squares.trace(0, 1, 2), squares[:, ::-1].trace(0, 1, 2)
        return any((sums == 3).any() for sums in lines)

"""Earlier experience, kept for the critic and for the states of the regression."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.memory import STATE, has_memory, without_memory
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.observations import count, map_leaves, take

STRETCH = 64  # the consecutive steps that are drawn together
_COMPARED_ROWS, _NEIGHBOURS = 384, 8


class Ring:
    """A ring of slots, oldest first. The observation after a step lies in the next slot, unless the episode terminated.

    Where no step follows, at a time limit or a rollout's end, that slot holds nothing else and is not ``is_step``.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.columns: dict[str, Any] = {}
        self.first = self.n_slots = self.n_steps = 0
        self.horizon = 0.0  # how many of the newest slots are drawn from
        self.infos: list[dict[str, Any]] = []  # of the steps, if they came with any
        self.n_added = 0

    def size(self) -> int:
        return self.n_steps

    @property
    def has_notes(self) -> bool:
        """Whether the steps can be relabelled with goals. Such steps are kept as the env gave them."""
        return "notes" in self.columns

    @property
    def state_shape(self) -> tuple[int, ...]:
        observations = self.columns.get("observations")
        return tuple(observations[STATE].shape[1:]) if has_memory(observations) else (0,)  # type: ignore[index]

    def add(self, rollout: Transitions, capacity: int, infos: Sequence[dict[str, Any]] = ()) -> None:
        """Keep a rollout, and the newest other steps that fit in ``capacity``."""
        if capacity == 0 or not self._fits(rollout):
            self.reset()
        if capacity == 0:
            return
        if rollout.notes is not None:
            serials = self.n_added + th.arange(len(rollout), device=rollout.rewards.device)
            rollout = replace(rollout, notes=rollout.notes | {"serial": serials})
        slots = _as_slots(rollout)
        self._drop_oldest(min(self.n_steps + len(rollout) - capacity, self.n_steps))
        self._append(slots)
        self._drop_oldest(self.n_steps - capacity)
        self.horizon = min(self.horizon + count(slots), self.n_slots)
        self.n_added += len(rollout)
        self.infos += infos
        del self.infos[: -self.n_steps]

    def forget(self, share: float) -> None:
        """Draw no longer from this oldest share of the rows."""
        self.horizon *= 1 - share

    @th.no_grad()
    def renew_states(self, advance: Callable[..., tuple[Any, th.Tensor]], n_rows: int, rng: np.random.Generator) -> None:
        """Run a recurrent policy's ``advance`` over about so many steps, in stretches, and store the states that it reaches.

        Otherwise replay would start from the states of an earlier LSTM, which the present one reads differently.
        """
        oldest = self.n_slots - int(self.horizon)
        starts = rng.permutation(np.arange(oldest - rng.integers(STRETCH), self.n_slots, STRETCH))[: -(-n_rows // STRETCH)]
        for slots in starts + np.arange(STRETCH)[:, None] if self.n_slots else ():
            places = self._places(slots[(slots >= oldest) & (slots < self.n_slots)])
            places = places[self.columns["is_step"][places] & ~self.columns["terminated"][places]]
            if len(places):
                rows, states = take(self.columns["observations"], places), self.columns["observations"][STATE]
                states[(places + 1) % len(states)] = advance(without_memory(rows), rows[STATE])[1]

    def largest_reward(self) -> float:
        """In size, of the rows that are drawn from."""
        slots = np.arange(self.n_slots - int(self.horizon), self.n_slots)
        return self.columns["rewards"][self._places(slots)].abs().max().item() if len(slots) else 0.0

    def draw(self, latest: Transitions, n_rows: int, rng: np.random.Generator, recency: float = 0.0) -> Transitions:
        """``latest``, followed by about ``n_rows`` earlier steps."""
        if not (n_rows > 0 and self.horizon >= 1 and self._fits(latest)):
            return latest
        return Transitions.join([latest, self.sample(n_rows, rng, recency)])

    def sample(self, n_rows: int, rng: np.random.Generator, recency: float = 0.0) -> Transitions:
        """About so many steps, in stretches, or all that there are. The oldest come first.

        :param recency: a stretch's age, as a share of the oldest's, is a uniform draw to the power of 1 plus this
        """
        horizon = int(self.horizon)
        if n_rows >= horizon * self.n_steps / self.n_slots:
            return self._read(np.arange(self.n_slots - horizon, self.n_slots)[None])
        length = min(STRETCH, n_rows)
        # The cuts between stretches move from draw to draw. Those at the ends reach past the slots, and are trimmed.
        ends = np.arange(self.n_slots + rng.integers(length), self.n_slots - horizon, -length)
        slots = ends[:, None] - np.arange(length, 0, -1)
        inside = (slots >= self.n_slots - horizon) & (slots < self.n_slots)
        ages = np.concatenate([[0], inside.sum(1).cumsum()]) / horizon
        boosts = self._surprise(slots, inside)
        masses = np.diff(ages ** (1 / (1 + recency))) / inside.mean(1) * boosts
        # One draw from each equal share of the mass, so that the batch covers the ages evenly.
        n_stretches, total = round(n_rows / length), masses.sum()
        drawn = np.searchsorted(masses.cumsum(), (np.arange(n_stretches) + rng.random()) * (total / n_stretches)).clip(
            max=len(ends) - 1
        )
        drawn = drawn[::-1]
        return self._read(slots[drawn], inside[drawn], total / (masses / boosts).sum() / boosts[drawn])

    def _surprise(self, slots: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """How much more often each stretch is drawn for its rewards and ends. It weighs that much less, so no mean changes.

        A rare, large reward is then in every batch at its true weight, and not in a few batches at many times that.
        """
        places, surprise = (self.first + slots.clip(0, self.n_slots - 1)) % count(self.columns), np.ones(len(slots))
        for name in ("rewards", "terminated"):
            values = self.columns[name].cpu().numpy()[places]
            squares = ((values - values.mean(dtype=float)) ** 2 * inside).mean(1)
            surprise += squares / (squares.mean() or 1)
        return np.sqrt(surprise)

    def everything(self) -> Transitions:
        return self._read(np.arange(self.n_slots)[None])

    def step_places(self) -> th.Tensor:
        """Where in the ``columns`` the steps lie."""
        places = self._places(np.arange(self.n_slots))
        return places[self.columns["is_step"][places]]

    def infos_of(self, steps: Transitions) -> list[dict[str, Any]]:
        """Of steps with notes that were read from here."""
        if not (self.infos and steps.notes):
            return [{}] * len(steps)
        return [self.infos[serial - self.n_added] for serial in steps.notes["serial"].tolist()]

    def holds(self, masks: bool, notes: bool) -> bool:
        """False once masking or hindsight has been switched on or off."""
        return not self.n_slots or ("legal" in self.columns, self.has_notes) == (masks, notes)

    def _read(self, stretches: np.ndarray, inside: np.ndarray | bool = True, weights: np.ndarray | None = None) -> Transitions:
        """The steps among these slots, (stretches, length), which are counted from the oldest.

        :param inside: the slots that count
        :param weights: one for each stretch
        """
        ends = np.zeros(stretches.shape, bool)
        ends[:, -1] = True
        places = self._places(stretches.ravel())
        is_step = self.columns["is_step"][places] & th.as_tensor(np.ravel(inside), device=places.device)
        places, rows = places[is_step], take(self.columns, places[is_step])
        rows["continues"] &= ~th.as_tensor(ends.ravel(), device=places.device)[is_step]
        following = (places[~rows["continues"] & ~rows["terminated"]] + 1) % count(self.columns)
        del rows["is_step"]
        if weights is not None:
            rows["weights"] = rows["rewards"].new_tensor(weights.repeat(stretches.shape[1]))[is_step]
        return Transitions(**{"legal": None} | rows, final_observations=take(self.columns["observations"], following))

    def _places(self, slots: np.ndarray) -> th.Tensor:
        return th.as_tensor((self.first + slots) % count(self.columns), device=self.columns["is_step"].device)

    def _fits(self, rollout: Transitions) -> bool:
        return self.holds(rollout.legal is not None, rollout.notes is not None)

    def _drop_oldest(self, n_steps: int) -> None:
        if n_steps > 0:
            # No two slots in a row lack a step.
            counted = self.columns["is_step"][self._places(np.arange(min(2 * n_steps + 1, self.n_slots)))].cumsum(0)
            n_dropped = int((counted <= n_steps).sum())
            self.first, self.n_slots, self.n_steps = self.first + n_dropped, self.n_slots - n_dropped, self.n_steps - n_steps

    def _append(self, slots: dict[str, Any]) -> None:
        needed = self.n_slots + count(slots)
        if not self.columns or needed > count(self.columns):
            kept = self._in_order() if self.columns else take(slots, slice(0))
            # Memory that has not been written to is not taken.
            self.columns = map_leaves(lambda old, new: _enlarged(old, new, needed + needed // 2), kept, slots)
            self.first = 0
        places = self._places(np.arange(self.n_slots, needed))
        self.columns = map_leaves(lambda column, new: _written(column, places, new), self.columns, slots)
        self.n_slots, self.n_steps = needed, self.n_steps + int(slots["is_step"].sum())

    def _in_order(self) -> dict[str, Any]:
        return take(self.columns, self._places(np.arange(self.n_slots)))

    def to_arrays(self) -> dict[str, Any]:
        """As plain NumPy data, which loads on any device."""
        steps = vars(self.everything().map(lambda column: column.cpu().numpy())) if self.n_steps else None
        return {"steps": steps, "horizon": self.horizon, "infos": self.infos}

    @classmethod
    def from_arrays(cls, content: dict[str, Any], device: th.device) -> Any:
        ring = cls()
        if content["steps"] is not None:
            steps = Transitions(**content["steps"]).map(lambda column: th.as_tensor(column, device=device))
            ring.add(steps, len(steps), content["infos"])
            ring.horizon = min(content["horizon"], ring.horizon)
        return ring


class Replay(Ring):
    """The agent's own recent steps, and beside them the ``logs``, which neither capacity nor forgetting removes.

    Logs and steps with notes are as the env gave them. Other steps are in the ``units`` that ``Rescaling`` last gave them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logs, self.episodes = Ring(), np.zeros(0, np.int64)
        self.units: dict[str | None, np.ndarray] = {}

    def size(self) -> int:
        return self.n_steps + self.logs.n_steps

    def add_logs(self, steps: Transitions, every_choice: th.Tensor) -> None:
        """It makes a new ring, so a shallow copy of the replay is left as it was."""
        if self.logs.n_steps:
            earlier = self.logs.everything()
            if (earlier.notes is None) != (steps.notes is None):
                raise ValueError("n_sampled_goal has been switched on or off since the replay's earlier logs were given")
            if earlier.notes and steps.notes:
                del earlier.notes["serial"]
                episodes = steps.notes["episode"] + earlier.notes["episode"].max()
                steps = replace(steps, notes=steps.notes | {"episode": episodes})
            steps = Transitions.join([earlier, steps], every_choice)
        self.logs = Ring()
        self.logs.add(steps, len(steps))

    def number_episodes(self, starts: np.ndarray) -> np.ndarray:
        """The number of each env's episode, given which of them begin a new one."""
        fresh = self.episodes.max(initial=0) + 1 + np.arange(len(starts))
        self.episodes = np.where(starts, fresh, self.episodes) if len(starts) == len(self.episodes) else fresh
        return self.episodes

    def to_arrays(self) -> dict[str, Any]:
        return super().to_arrays() | {"logs": self.logs.to_arrays(), "episodes": self.episodes, "units": self.units}

    @classmethod
    def from_arrays(cls, content: dict[str, Any], device: th.device) -> "Replay":
        replay = super().from_arrays(content, device)
        replay.logs = Ring.from_arrays(content["logs"], device)
        replay.episodes, replay.units = content["episodes"], content["units"]
        return replay


def _as_slots(rollout: Transitions) -> dict[str, Any]:
    rows = th.arange(len(rollout), device=rollout.rewards.device).repeat_interleave(1 + rollout.cut_short)
    is_step = rows.diff(prepend=rows[:1] - 1) > 0
    columns = {
        name: column
        for name, column in vars(rollout).items()
        if column is not None and name not in ("final_observations", "weights")
    }
    slots = take(columns, rows)
    map_leaves(lambda leaf, final: leaf.__setitem__(~is_step, final), slots["observations"], rollout.final_observations)
    return slots | {"is_step": is_step}


def _enlarged(column: th.Tensor, like: th.Tensor, n_slots: int) -> th.Tensor:
    larger = column.new_empty((n_slots, *like.shape[1:]))
    larger[: len(column)] = column
    return larger


def _written(column: th.Tensor, places: th.Tensor, new: th.Tensor) -> th.Tensor:
    """A wrapper may hand out floats where bytes were stored, so the column takes the type that holds both."""
    column = column.to(th.promote_types(column.dtype, new.dtype))
    return column.index_copy_(0, places, new.to(column.dtype))


def contradiction(keys: th.Tensor, errors: th.Tensor, n_latest: int) -> float:
    """From 0 to 1: how far the critic's errors on replayed rows are the opposite of its errors on the nearest new rows.

    A critic that is fitted to two versions of a task errs in opposite ways on them. Noise and new ground show no such pattern.

    :param keys: each row's state and action, (rows, n), with the latest rollout's first
    """
    if len(keys) < n_latest + _NEIGHBOURS or n_latest < _NEIGHBOURS:
        return 0.0
    new = th.linspace(0, n_latest - 1, min(n_latest, _COMPARED_ROWS), device=keys.device).long()
    old = th.linspace(n_latest, len(keys) - 1, min(len(keys) - n_latest, _COMPARED_ROWS), device=keys.device).long()
    distances = th.cdist(keys[old], keys[new]).cpu().numpy()
    near = distances <= np.partition(distances, _NEIGHBOURS - 1)[:, _NEIGHBOURS - 1, None]  # a quarter of topk's cost
    shares = errors.new_tensor(near)
    expected, found = (shares @ errors[new] / shares.sum(1)).double(), errors[old].double()
    return (-(expected @ found) / (expected.norm() * found.norm())).nan_to_num(0).clamp(0, 1).item()

"""Demonstrations and logged transitions, from arrays, a Minari dataset or SB3's replay buffer, checked row by row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.observations import categories, count, keyed_spaces, leaf_spaces, map_leaves
from sb3_ampo.spaces.structure import by_path, named_leaves

# No policy is this likely to act so, and so Retrace backs these rows up over one step, which needs no probability.
UNKNOWN_LOG_PROB = 1e4
_OUTCOMES = ("rewards", "next_observations", "terminated", "truncated")
_ROUNDING = 1e-6


@dataclass
class Logs:
    """The arguments of ``pretrain``, one row for each step."""

    observations: Any
    actions: Any
    action_masks: Any = None
    rewards: Any = None
    next_observations: Any = None
    terminated: Any = None
    truncated: Any = None

    @property
    def has_outcomes(self) -> bool:
        return any(getattr(self, name) is not None for name in _OUTCOMES)

    def unpacked(self, policy: Any) -> "Logs":
        """With a Minari dataset's arrays, if one stands in the place of the observations."""
        if not hasattr(self.observations, "iterate_episodes"):
            if self.actions is None:
                raise ValueError("pretrain needs actions beside the observations, or else a Minari dataset")
            return self
        if given := [name for name in ("actions", *_OUTCOMES) if getattr(self, name) is not None]:
            raise ValueError(f"A Minari dataset has its own {given[0]}: leave that argument out")
        return _from_minari(self.observations, policy, self.action_masks)

    def demonstrations(self, policy: Any) -> tuple[Any, th.Tensor, th.Tensor | None]:
        """Observations, choices and legal choices."""
        arrays = _read_observations("observations", self.observations, policy, bounded=self.has_outcomes)
        return policy.read_demonstrations(arrays, self.actions, self.action_masks)

    def transitions(self, policy: Any) -> tuple[Transitions, Any]:
        """The steps, and each one's next observation. A row continues into the next if that starts where it ended."""
        if missing := [name for name in _OUTCOMES[:2] if getattr(self, name) is None]:
            raise ValueError(f"Logged transitions need {' and '.join(missing)} too")
        observations, choices, legal = self.demonstrations(policy)
        arrays = _read_observations("next_observations", self.next_observations, policy, bounded=True)
        _check_length("next_observations", count(arrays), len(choices))
        following = policy.obs_to_tensor(arrays)[0]
        rewards, terminated, truncated = (
            th.as_tensor(_read_column(name, getattr(self, name), len(choices)), device=choices.device)
            for name in ("rewards", "terminated", "truncated")
        )
        joins = map_leaves(lambda now, then: (now.roll(-1, 0) == then).reshape(len(now), -1).all(1), observations, following)
        continues = th.stack([~terminated, ~truncated, *(joins.values() if isinstance(joins, dict) else [joins])]).all(0)
        continues[-1] = False
        rows = th.arange(len(choices), device=choices.device)
        episode_steps = rows - (rows * ~continues.roll(1)).cummax(0).values
        log_probs = th.full_like(rewards, UNKNOWN_LOG_PROB)
        steps = Transitions(observations, choices, legal, rewards, terminated, continues, episode_steps, log_probs, None)
        return steps.followed_by(following), following


def _read_observations(name: str, given: Any, policy: Any, bounded: bool) -> Any:
    """:param bounded: whether they are the env's own, and so must lie inside a Box"""
    space = policy.observation_space
    if not isinstance(space, spaces.Dict):
        return _read_leaf(name, given, space, bounded)
    if isinstance(given, list | np.ndarray):  # one nested value for each step
        rows = [by_path(observation, space.spaces) for observation in given]
        given = {key: [row[key] for row in rows if key in row] for key in space.spaces}
    if (found := by_path(given, space.spaces)).keys() != space.spaces.keys():
        raise ValueError(f"{name} has the entries {list(found)}; expected {list(space.spaces)}")
    arrays = {key: _read_leaf(f"{name}[{key!r}]", found[key], leaf, bounded) for key, leaf in space.spaces.items()}
    for key, array in arrays.items():
        _check_length(f"{name}[{key!r}]", len(array), max(map(len, arrays.values())))
    return arrays


def _read_leaf(name: str, given: Any, space: Any, bounded: bool) -> np.ndarray:
    array = _as_numbers(name, given)
    if array.ndim == 4 and array.shape[1:] != space.shape and np.moveaxis(array, -1, 1).shape[1:] == space.shape:
        array = np.moveaxis(array, -1, 1)  # the policy has an image's channels first
    if not array.size or np.squeeze(array[0]).shape != tuple(size for size in space.shape if size != 1):
        raise ValueError(f"{name} must hold at least one row of shape {space.shape}; got shape {array.shape}")
    array = array.reshape(-1, *space.shape)
    _check_rows(name, array, np.isfinite(array), "holds NaN or infinity")
    if not isinstance(space, spaces.Box):
        first, sizes = (0, 2) if isinstance(space, spaces.MultiBinary) else categories(space)
        ranks = array.reshape(len(array), -1) - first
        _check_rows(name, array, (ranks >= 0) & (ranks < sizes) & (ranks % 1 == 0), f"lies outside the space {space}")
    elif bounded:
        low, high = (bound + side * _ROUNDING * abs(bound.astype(float)) for bound, side in ((space.low, -1), (space.high, 1)))
        _check_rows(name, array, (array >= low) & (array <= high), f"lies outside the space {space}")
    return array.astype(space.dtype if bounded else array.dtype)


def _read_column(name: str, given: Any, n_rows: int) -> np.ndarray:
    """Rewards, or flags."""
    array = np.zeros(n_rows) if given is None else _as_numbers(name, given)
    _check_length(name, len(array), n_rows)
    if array.size != n_rows:
        raise ValueError(f"{name} must hold one number for each step; got shape {array.shape}")
    if name == "rewards":
        _check_rows(name, array, abs(array) <= np.finfo(np.float32).max, "holds NaN or infinity")
    else:
        _check_rows(name, array, (array == 0) | (array == 1), "is neither true nor false")
    return array.ravel().astype(np.float32 if name == "rewards" else bool)


def _as_numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.atleast_1d(given.numpy(force=True) if isinstance(given, th.Tensor) else given)
        return array if array.dtype.kind in "biuf" else np.array(array.tolist(), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in rows of one shape: {error}") from None


def _check_length(name: str, n_rows: int, expected: int) -> None:
    if n_rows != expected:
        raise ValueError(f"{name} has {n_rows} rows for {expected} observations, so row {min(n_rows, expected)} is incomplete")


def _check_rows(name: str, array: np.ndarray, fits: np.ndarray, fault: str) -> None:
    if not fits.all():
        row = int(fits.reshape(len(array), -1).all(1).argmin())
        raise ValueError(f"Row {row} of {name}, {array[row]}, {fault}")


def _from_minari(dataset: Any, policy: Any, action_masks: Any) -> Logs:
    """An episode there has one more observation than it has steps."""

    def flat(value: Any, space: spaces.Space) -> Any:
        leaves = map_leaves(np.asarray, by_path(value, named_leaves(space)))
        return leaves.get("", leaves)

    def columns(episode: Any) -> dict[str, Any]:
        observations = flat(episode.observations, policy.observation_space)
        return {
            "observations": map_leaves(lambda leaf: leaf[:-1], observations),
            "actions": flat(episode.actions, policy.action_space),
            "rewards": episode.rewards,
            "next_observations": map_leaves(lambda leaf: leaf[1:], observations),
            "terminated": episode.terminations,
            "truncated": np.arange(len(episode.rewards)) == len(episode.rewards) - 1,
        }

    if not (episodes := [columns(episode) for episode in dataset.iterate_episodes()]):
        raise ValueError("The Minari dataset has no episode")
    return Logs(**map_leaves(lambda *parts: np.concatenate(parts), *episodes), action_masks=action_masks)


def from_sb3_buffer(buffer: ReplayBuffer, policy: Any) -> Logs:
    """Each env's steps in turn, oldest first. SB3 keeps them from before ``VecNormalize``, and Box actions on [−1, 1]."""
    theirs, ours = ({key: leaf.shape for key, leaf in keyed_spaces(x.observation_space).items()} for x in (buffer, policy))
    if theirs != ours or buffer.action_space != policy.action_space:
        raise ValueError(f"The buffer holds experience of other spaces: {buffer.observation_space}, {buffer.action_space}")
    slots = (buffer.pos + np.arange(buffer.buffer_size)) % buffer.buffer_size if buffer.full else np.arange(buffer.pos)
    if buffer.optimize_memory_usage and buffer.full:
        slots = slots[1:]  # the newest step's next observation has replaced the oldest one's own

    def rows(array: np.ndarray, shape: tuple[int, ...] = (), shift: int = 0) -> np.ndarray:
        return array[(slots + shift) % buffer.buffer_size].swapaxes(0, 1).reshape(len(slots) * buffer.n_envs, *shape)

    def observations(stored: Any, shift: int = 0) -> Any:
        return map_leaves(lambda leaf, array: rows(array, leaf.shape, shift), leaf_spaces(policy.observation_space), stored)

    actions = rows(buffer.actions, policy.action_space.shape)
    if isinstance(space := policy.action_space, spaces.Box):
        actions = space.low + (actions + 1.0) / 2 * (space.high - space.low)
    dones, timeouts = rows(buffer.dones) > 0, rows(buffer.timeouts) > 0
    after = (buffer.observations, 1) if buffer.optimize_memory_usage else (buffer.next_observations, 0)
    last = np.tile(np.arange(len(slots)) == len(slots) - 1, buffer.n_envs)
    outcomes = (rows(buffer.rewards), observations(*after), dones & ~timeouts, dones | last)
    return Logs(observations(buffer.observations), actions, None, *outcomes)

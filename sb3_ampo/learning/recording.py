"""What hindsight needs of a rollout and the buffer lacks: original observations and rewards, last observations, infos."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

from sb3_ampo.learning.goals import Hindsight
from sb3_ampo.learning.normalization import Normalization
from sb3_ampo.learning.replay import Replay
from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.idle_steps import real_steps
from sb3_ampo.spaces.observations import map_leaves

_MAX_INFO_ENTRIES = 256  # of one array
_ADDED_BY_WRAPPERS = ("terminal_observation", "episode", "TimeLimit.truncated")


class Recorder:
    """Watches the steps of one rollout. It numbers episodes on from where ``replay`` left off."""

    def __init__(self, hindsight: Hindsight, normalization: Normalization, replay: Replay, observations: Any) -> None:
        self.hindsight, self.normalization, self.replay = hindsight, normalization, replay
        self.observations = normalization.latest_observations(observations)
        self.steps: list[dict[str, Any]] = []

    def record(self, starts: np.ndarray, idle: np.ndarray | None, new_obs: Any, rewards: np.ndarray, infos: Any) -> None:
        """Call it straight after the env's step. ``starts`` marks the steps that began an episode."""
        before, self.observations = self.observations, self.normalization.latest_observations(new_obs)
        following = map_leaves(np.array, self.observations)
        for index, info in enumerate(infos):
            if info.get("terminal_observation") is not None:
                for key, leaf in self.normalization.undo(info["terminal_observation"]).items():
                    following[key][index] = leaf
        self.steps.append(
            {
                "observations": before,
                "following": following,
                "rewards": self.normalization.latest_rewards(rewards),
                "seen_rewards": np.array(rewards, np.float32),
                "episodes": self.replay.number_episodes(np.asarray(starts, bool)),
                "infos": np.array([_plain(info) for info in infos], object),
                "idle": np.zeros(len(infos), bool) if idle is None else idle.copy(),
            }
        )

    def annotate(self, rollout: Transitions, rewards: th.Tensor) -> tuple[Transitions, list[dict[str, Any]]]:
        """The rollout as the env gave it, ready to be relabelled, and its infos.

        :param rewards: as they stand in the buffer, where a callback may have edited them
        """
        staged = map_leaves(lambda *steps: np.stack(steps, 1), *self.steps)
        real = real_steps(staged.pop("idle"), len(rollout))
        rows = map_leaves(lambda column: column[real], staged)
        infos = rows.pop("infos").tolist()
        rows["rewards"] += self.normalization.undo_rewards(rewards.cpu().numpy() - rows["seen_rewards"])  # edits
        rows = map_leaves(lambda column: th.as_tensor(column, device=rollout.rewards.device), rows)
        raw = replace(rollout, observations=rows["observations"], rewards=rows["rewards"]).followed_by(rows["following"])
        return self.hindsight.annotate(raw, rows["following"], rows["episodes"], infos), infos


def _plain(info: dict[str, Any]) -> dict[str, Any]:
    """A copy of the entries that are small, and that any file or process can take."""
    kept: dict[str, Any] = {}
    for key, value in info.items():
        if key in _ADDED_BY_WRAPPERS:
            continue
        if isinstance(value, dict):
            kept[key] = _plain(value)
        elif value is None or np.isscalar(value):
            kept[key] = value
        elif isinstance(value, np.ndarray) and value.dtype != object and value.size <= _MAX_INFO_ENTRIES:
            kept[key] = value.copy()
        elif isinstance(value, list | tuple) and len(value) <= _MAX_INFO_ENTRIES and all(map(np.isscalar, value)):
            kept[key] = value[:]
    return kept

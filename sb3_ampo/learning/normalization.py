"""``VecNormalize`` for steps that are kept as the env gave them, and scaled by the statistics in force when drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.returns import reverse_scan
from sb3_ampo.spaces.observations import keyed_spaces, map_leaves
from sb3_ampo.spaces.preprocessing import moments_of


class Normalization:
    """With no ``normalizer`` it changes nothing.

    :param space: of the policy's observations
    """

    def __init__(self, normalizer: VecNormalize | None, space: spaces.Space) -> None:
        self.normalizer, self.leaves = normalizer, keyed_spaces(space)
        self.moments = moments_of(normalizer) if normalizer is not None and normalizer.norm_obs else {}
        if any(key not in self.leaves or self.leaves[key].shape != m.mean.shape for key, m in self.moments.items()):
            raise ValueError(
                "Logs and goals need VecNormalize outside any wrapper that reshapes observations, as VecFrameStack does"
            )

    def observations(self, raw: Any) -> Any:
        if self.normalizer is None or not self.moments:
            return raw
        scaled = self.normalizer.normalize_obs(map_leaves(lambda leaf: leaf.cpu().numpy(), raw))
        return map_leaves(lambda new, old: th.as_tensor(new, device=old.device), scaled, raw)

    def steps(self, raw: Transitions) -> Transitions:
        """As the agent would meet them now."""
        rewards = raw.rewards
        if self.normalizer is not None:
            rewards = rewards.new_tensor(self.normalizer.normalize_reward(rewards.cpu().numpy()))
        observations, finals = self.observations(raw.observations), self.observations(raw.final_observations)
        return replace(raw, observations=observations, final_observations=finals, rewards=rewards, notes=None)

    def latest_observations(self, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A copy of the env's latest Dict observations, as they were before ``VecNormalize`` made ``seen`` of them."""
        raw: Any = self.normalizer and self.normalizer.old_obs
        return {key: np.array(raw[key] if key in self.moments else leaf) for key, leaf in seen.items()}

    def latest_rewards(self, seen: np.ndarray) -> np.ndarray:
        return np.array(seen if self.normalizer is None else self.normalizer.old_reward, np.float32)

    def undo(self, seen: dict[str, Any]) -> dict[str, Any]:
        """For a terminal observation, of which ``VecNormalize`` keeps no original."""
        raw: Any = seen if self.normalizer is None else self.normalizer.unnormalize_obs(seen)
        return raw | {key: raw[key].round() for key in self.moments if self.leaves[key].dtype.kind != "f"}

    def undo_rewards(self, seen: np.ndarray) -> np.ndarray:
        return seen if self.normalizer is None else self.normalizer.unnormalize_reward(seen)

    @contextmanager
    def fitted_to(self, raw: Transitions) -> Iterator[None]:
        """Count these steps into statistics that are still being learned, and take them out again if the block fails.

        Otherwise the first env steps would move the statistics far from those that the networks were fitted under.
        """
        normalizer = self.normalizer
        if normalizer is None or not normalizer.training:
            yield
            return
        columns = raw.observations if isinstance(raw.observations, dict) else {"": raw.observations}
        returns = reverse_scan(raw.rewards.flip(0), normalizer.gamma * raw.continues.roll(1).flip(0))
        updates = [(normalizer.ret_rms, returns), *((moments, columns[key]) for key, moments in self.moments.items())]
        before = [deepcopy(vars(moments)) for moments, _ in updates]
        try:
            for moments, column in updates:
                moments.update(column.double().cpu().numpy())
            yield
        except BaseException:
            for (moments, _), state in zip(updates, before, strict=True):
                vars(moments).update(state)
            raise

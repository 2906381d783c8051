"""Telling rewards that show the way from those that leave the agent to search."""

import torch as th

from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.components import is_continuous

_JUDGED_ROWS = 256  # the first of a batch, which are the latest rollout's
_RARE_STEPS = 40  # gains are rare if so many steps often pass without one


def scarcity(steps: Transitions, layout: ActionLayout) -> float:
    """From 0 to 1: how far gains are rare, while the other rewards point nowhere."""
    rewards = steps.rewards[:_JUDGED_ROWS]
    rarity = (rewards <= 0).float().mean().item() ** _RARE_STEPS
    if not rarity:
        return 0.0
    actions = layout.entries(layout.to_env(steps.choices[:_JUDGED_ROWS])) if is_continuous(layout.space) else None
    return rarity * _poverty(rewards, actions) ** 4


def _poverty(rewards: th.Tensor, actions: th.Tensor | None) -> float:
    """Near 1 where the rewards take only a few values, or are a cost of the Box ``actions``."""
    repeated = 1 - len(rewards.unique()) / len(rewards)
    if actions is None:
        return repeated
    terms, centred = th.cat([actions, actions**2, actions.abs()], 1).double().cpu(), (rewards - rewards.mean()).double().cpu()
    terms = terms - terms.mean(0)
    explained = terms @ th.linalg.lstsq(terms, centred[:, None], driver="gelsd").solution
    return max(repeated, (explained.square().sum() / centred.square().sum()).nan_to_num(1).clamp(max=1).item())

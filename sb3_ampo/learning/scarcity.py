"""Telling rewards that show the way from those that leave the agent to search."""

import torch as th

from sb3_ampo.learning.transitions import Transitions
from sb3_ampo.spaces.actions import ActionLayout
from sb3_ampo.spaces.components import is_continuous

_JUDGED_ROWS = 256  # the first of a batch, which are the latest rollout's
_RARE_STEPS = 40  # gains are rare if so many steps often pass without one
_ROUNDING = 1e-4  # by which equal rewards may differ, once replay has converted their units many times


def scarcity(steps: Transitions, layout: ActionLayout) -> float:
    """From 0 to 1: how far gains are rare, while the other rewards point nowhere."""
    rewards = steps.rewards[:_JUDGED_ROWS]
    rarity = (rewards <= 0).float().mean().item() ** _RARE_STEPS
    if not rarity:
        return 0.0
    repeated = 1 - len(rewards.unique()) / len(rewards)
    return rarity * max(repeated, _action_cost(rewards, steps.choices[:_JUDGED_ROWS], layout)) ** 4


def gains(steps: Transitions) -> th.Tensor:
    """The steps with a positive reward. Where every step costs, an end that costs no more than a usual step is a gain too."""
    all_cost = (steps.rewards[~steps.terminated] < 0).all()
    return (steps.rewards > 0) | (all_cost & steps.terminated & (steps.rewards >= steps.rewards.median()))


def hard_costs(steps: Transitions, features: th.Tensor, layout: ActionLayout) -> float:
    """The share of the costly steps that it takes foresight to avoid, such as those of a long queue or a missed ball.

    A cost is easy if it is one of the action's size, or if other actions in the very same state have escaped all costs for
    good, as beside a pit. An idle policy may avoid all of those, so they say nothing of what else there is to find.

    :param features: of the steps' states, and then of their final observations
    """
    others = ~gains(steps)
    cheapest = steps.rewards.where(others, -th.inf).max()
    free = steps.rewards >= cheapest * (1 + _ROUNDING)
    if free.all() or _action_cost(steps.rewards[others], steps.choices[others], layout) > 0.5:
        return 0.0
    states, finals = _kinds(features).tensor_split([len(steps)])
    pairs, following = _kinds(th.cat([features[: len(steps)], steps.choices], 1)), steps.following(states, finals)

    def marked(kinds: th.Tensor, rows: th.Tensor) -> th.Tensor:
        return free.new_zeros(len(features)).index_fill_(0, kinds[rows], True)

    # An untried choice may be a way out, so only a state in which all were tried counts against the steps that lead to it.
    n_tried = th.bincount(states.new_zeros(int(pairs.max()) + 1).scatter_(0, pairs, states), minlength=len(features))
    known = (n_tried >= layout.sizes.prod(dtype=float))[following] & ~steps.terminated
    bad, by_chance = ~free, marked(pairs, free)[pairs]
    while True:  # a choice that only puts a cost off, like running a worn part on, is as bad as one that pays it
        trapped = marked(states, bad) & ~marked(states, ~marked(pairs, bad)[pairs])
        hard, more = (trapped[states] | by_chance)[~free], bad | (trapped[following] & known)
        if hard.all() or more.equal(bad):
            return hard.float().mean().item()
        bad = more


def _kinds(rows: th.Tensor) -> th.Tensor:
    """An index that equal rows share. One number for each row is far quicker to sort than the rows."""
    fingerprints = rows.double() @ th.arange(1, rows.shape[1] + 1, device=rows.device).double().sin()
    return fingerprints.float().unique(return_inverse=True)[1]


def _action_cost(rewards: th.Tensor, choices: th.Tensor, layout: ActionLayout) -> float:
    """The share of the rewards' variance that a Box action explains by itself."""
    if not is_continuous(layout.space):
        return 0.0
    actions = layout.entries(layout.to_env(choices))
    terms, centred = th.cat([actions, actions**2, actions.abs()], 1).double().cpu(), (rewards - rewards.mean()).double().cpu()
    terms = terms - terms.mean(0)
    explained = terms @ th.linalg.lstsq(terms, centred[:, None], driver="gelsd").solution
    return (explained.square().sum() / centred.square().sum()).nan_to_num(1).clamp(max=1).item()

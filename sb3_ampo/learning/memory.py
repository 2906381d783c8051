"""How a recurrent policy's state travels with experience.

Each row is wrapped with the state that the agent had on reaching it, and in an update with a position too. Rows with
consecutive positions are consecutive steps of one episode. So any selection of rows, in any order, can be unrolled: each
run of consecutive rows starts from its stored state.
"""

from dataclasses import replace
from typing import Any

import torch as th

from sb3_ampo.learning.transitions import Transitions

# No key of an observation space can clash with these, since torch refuses a dot in a module's name.
OBSERVATION, STATE, POSITION = ".observation", ".state", ".position"


def has_memory(observations: Any) -> bool:
    return isinstance(observations, dict) and STATE in observations


def without_memory(observations: Any) -> Any:
    return observations[OBSERVATION] if has_memory(observations) else observations


def with_memory(observations: Any, states: th.Tensor) -> dict[str, Any]:
    return {OBSERVATION: observations, STATE: states}


def attach_memory(rollout: Transitions, before: th.Tensor, after: th.Tensor) -> Transitions:
    """:param before: the state on reaching each row, and ``after`` on leaving it"""
    finals = with_memory(rollout.final_observations, after[rollout.cut_short])
    return replace(rollout, observations=with_memory(rollout.observations, before), final_observations=finals)


def in_sequence(transitions: Transitions) -> Transitions:
    """With positions, if the rows have states. Without them, no row follows another."""
    if not has_memory(transitions.observations):
        return transitions
    # A position is skipped where a row does not follow the last. That row's final observation takes it.
    positions = (1 + 2 * (~transitions.continues).roll(1)).cumsum(0)
    finals = transitions.final_observations | {POSITION: positions[transitions.cut_short] + 1}
    return replace(transitions, observations=transitions.observations | {POSITION: positions}, final_observations=finals)


def find_runs(positions: th.Tensor, longest: int) -> tuple[th.Tensor, th.Tensor]:
    """Each row's step within its run, and the number of that run. Runs are cut to ``longest`` rows."""
    ordered, order = positions.sort(stable=True)
    index = th.arange(len(order), device=order.device)
    begins = ordered.diff(prepend=ordered[:1]) != 1
    steps = (index - (index * begins).cummax(0).values) % longest
    back = order.argsort()
    return steps[back], ((steps == 0).cumsum(0) - 1)[back]

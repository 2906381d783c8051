"""Every tuned number of AMPO and MDPO.

A default follows from the kind of action, smoothly from the rollout's size, and from the steps learned so far. It never
follows from an env's name or from the budget, so a run may be cut into pieces, or have no end.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sb3_ampo.parsing import number, refuse_unknown


@dataclass(frozen=True)
class Settings:
    """One update's numbers. Each can be given, and none switches another."""

    # The agent's arguments of these names.
    learning_rate: float
    batch_size: int
    n_epochs: int
    replay_ratio: float
    curiosity: float
    gamma: float
    gae_lambda: float
    ent_coef: float
    score_decay: float | None
    normalize_advantage: bool
    advantage_clip: float | None
    baseline: bool
    doubly_robust: bool | None
    action_weighting: str
    max_grad_norm: float | None
    n_sampled_goal: int
    # The entries of its `settings` argument, which `TUNED` describes.
    half_life: float
    settling: float
    divergence: float
    reach: float
    score_rate: float
    haste: float
    entropy_floor: float
    max_decay: float
    sampling: float
    sampled_decay: float
    stray_share: float
    caution: float
    shrinkage: float
    dropout: float
    pessimism: float
    memory_decay: float
    wariness: float
    ratio_power: float
    averaging: float
    recency: float
    forgetting: float
    zoom: float
    levelling: float
    runaway: float
    goal_run: float
    evidence: float
    clone_pull: float
    head_start: float
    guidance: float
    impatience: float


Value = float | tuple[float, ...]  # a number, or a course as `_value_at` reads it


class Tuned(NamedTuple):
    discrete: Value
    continuous: Value  # for a Box of floats
    off: float | None  # the value that switches the mechanism off, where it is one
    high: float  # the most that may be given


# The rollout, over all envs, that `divergence` and `averaging` are stated for.
USUAL_ROLLOUT = 256
ARGUMENTS: dict[str, tuple[float, float]] = {
    "learning_rate": (2e-3, 3e-4),
    "rollout": (512, 256),
    "batch_size": (256, 256),
    "n_epochs": (4, 8),
    "replay_ratio": (12, 32),
    "replay_size": (100_000, 300_000),
    "curiosity": (2.0, 2.0),
    "gae_lambda": (0.95, 0.9),
}
TUNED = {
    # The steps in which a moving setting covers half of its remaining way.
    "half_life": Tuned(30_000, 50_000, None, 1e18),
    # The most by which a long run divides the default learning rate and the default entropy floor.
    "settling": Tuned(1, 3, 1, 1e3),
    # How far the default step moves the policy, as a KL divergence.
    "divergence": Tuned((0.025, 0.004), (0.12, 0.01), None, 1e3),
    # The most that a solved step adds to the score of an action with a typical advantage, while those are at their peak.
    "reach": Tuned((1.5, 0.2), 10, 1e18, 1e18),
    # The score network's learning rate, as a multiple of the critic's.
    "score_rate": Tuned((0.7, 0.1), (1.75, 0.6), None, 1e3),
    # The most by which a fit of few gradient steps multiplies that rate.
    "haste": Tuned(2, 2, 1, 1e3),
    # The least entropy, as a share of the largest; for a Gaussian, its least deviation.
    "entropy_floor": Tuned((0.5, 0.05), (0.6, 0.18), 0, 1),
    # The most that one update gives up to hold the entropy floor. Where Q is sharply peaked, a Gaussian narrows past it.
    "max_decay": Tuned(0.2, (0.22, 0.1), 0, 1),
    # The share of the critic's sampled error that the target takes, as a multiple of the critic's variance over the error's.
    # The samples' noise would slow a young run, and the critic's bias is what stops an old one.
    "sampling": Tuned((0, 8, 2), 0, 0, 1e18),
    # The least decay of the scores where that share is 1. Without any, the samples' noise would add up in them.
    "sampled_decay": Tuned(0.01, 0.01, 0, 1),
    # The probability that the bound on a table's gaps leaves to all but the best choice, in every state.
    "stray_share": Tuned((0.1, 0.002), 4e-4, 0, 1),
    # The joint critic's V is lowered by this many deviations of Q under the policy.
    "caution": Tuned(0, 0.25, 0, 10),
    # The critic's weight decay where the rewards are all noise.
    "shrinkage": Tuned(0, 3, 0, 1e3),
    # Where they are, the share of the divergence that is given up, and of the way to one-step targets that the critic's go.
    "wariness": Tuned(0, 0.92, 0, 0.999),
    # The share of the critic's hidden units that its fit drops. It rises with `replay_ratio`, against learning rows by heart.
    "dropout": Tuned(0, 0, 0, 0.9),
    # The share of the way that V goes down to a second critic's, where that is lower. In a young run it hides rare rewards.
    "pessimism": Tuned(0, (0, 0.4, 1), 0, 1),
    # The weight decay of an LSTM, which rises with `replay_ratio` too. Large weights let it learn sequences by heart.
    "memory_decay": Tuned(0, 0, 0, 1e3),
    # Retrace's importance ratio is raised to this power, which lengthens the traces.
    "ratio_power": Tuned(1, (0, 0.15), 1, 1),
    # The share of the acting policy that outlasts 256 steps.
    "averaging": Tuned(0, (0, 0.85), 0, 0.999),
    # How much replay favours recent rows: their age is a uniform draw to the power of 1 plus this.
    "recency": Tuned(1, (0.5, 1.5, 1), 0, 100),
    # How quickly replay gives up old rows that the latest rollout contradicts.
    "forgetting": Tuned(1, 1, 0, 1),
    # Curiosity is halved where a typical state's value stands out by this many advantages, or hard costs guide as much.
    "guidance": Tuned(6, 6, 1e18, 1e18),
    # The most by which an action that changes nothing is marked down, in typical advantages.
    "impatience": Tuned(3, 0, 0, 1e3),
    # The factor by which a Gaussian widens after each of its first rollouts, toward wide bounds.
    "zoom": Tuned(1, 4, 1, 100),
    # The share of the critic's mean error that goes into its last bias before each fit.
    "levelling": Tuned(0, 1, 0, 1),
    # Costs run away if those that last exceed this many times those that an episode starts with. Far states then count less.
    "runaway": Tuned(5, 5, 1e18, 1e18),
    # The most consecutive steps that share a hindsight goal, and so one trace.
    "goal_run": Tuned(8, 8, 1, 64),
    # After cloning, the sum of the critic's squared z-scores that earns full steps.
    "evidence": Tuned(200, 60, 0, 1e18),
    # The share of the way back to the clone that each step on logs goes.
    "clone_pull": Tuned(0.07, 0.07, 0, 1),
    # The half-lives of learning that a clone is credited with.
    "head_start": Tuned(0, 2, 0, 100),
}
_DEPARTURES = (
    "stray_share",
    "caution",
    "wariness",
    "ratio_power",
    "averaging",
    "haste",
    "zoom",
    "pessimism",
    "sampling",
    "runaway",
    "impatience",
)
LITERAL_SETTINGS = {name: TUNED[name].off for name in _DEPARTURES}
# Each state of a Discrete observation is learned alone, so one that is first reached late still needs whole steps.
FOR_STATE_TABLES = {"reach": 2}
_MOST_DROPOUT, _MOST_FURTHER, _MOST_MEMORY_DECAY = 0.04, 4, 1.6
_GROWN_UP = 6  # half-lives, after which the moving settings have all but arrived


def for_spare_compute(effort: float, continuous: bool, recurrent: bool) -> dict[str, Any]:
    """The defaults at a ``replay_ratio`` of effort³ times the usual one.

    A closer critic can bear longer steps. With memory or discrete actions, those learn worse.
    They also narrow a Gaussian faster, so it takes more decay to hold its floor.
    """
    spare = 1 - 1 / effort
    if recurrent:
        return {"memory_decay": _MOST_MEMORY_DECAY * spare}
    if not continuous:
        return {}
    usual: dict[str, Any] = {name: tuned.continuous for name, tuned in TUNED.items()}
    further, (*pessimism, wait) = 1 + _MOST_FURTHER * spare, usual["pessimism"]
    return {
        "dropout": _MOST_DROPOUT * spare,
        "pessimism": [*(end + (1 - end) * (1 - effort**-2) for end in pessimism), wait],
        "divergence": [end * further for end in usual["divergence"]],
        "max_decay": [1 - (1 - end) ** further for end in usual["max_decay"]],
    }


def check_settings(name: str, given: Any) -> dict[str, Any]:
    """The ``settings`` argument as plain data: for each name a number, or a course as a list."""
    if not isinstance(given, dict):
        raise ValueError(f"{name} must be a dict, such as {{'averaging': 0}}; got {given!r}")
    given = {str(key).strip().lower().replace("-", "_"): value for key, value in given.items()}
    refuse_unknown(name, given, TUNED)

    def clean(key: str, value: Any) -> float | list[float]:
        check = partial(number, f"{name}[{key!r}]", high=TUNED[key].high, above=key in ("half_life", "guidance"))
        if key == "half_life" or not _is_course(value):
            return check(value)
        return [*map(check, value[:2]), *(number(f"The wait of {name}[{key!r}]", wait) for wait in value[2:])]

    return {key: clean(key, value) for key, value in given.items()}


def tuned_values(continuous: bool, given: dict[str, Any], steps_learned: int) -> dict[str, float]:
    """Each of ``TUNED`` as it stands after so many steps."""
    values: dict[str, Any] = {name: tuned[continuous] for name, tuned in TUNED.items()} | given
    values = {name: _value_at(value, steps_learned, values["half_life"]) for name, value in values.items()}
    if "entropy_floor" not in given:
        values["entropy_floor"] /= calming(values, steps_learned)
    return values


def calming(values: dict[str, float], steps_learned: int) -> float:
    """From 1 to ``settling``. The noise that makes a short run learn fast is what limits a long one."""
    return max(min(math.sqrt(steps_learned / (_GROWN_UP * values["half_life"])), values["settling"]), 1.0)


def youth(steps_learned: int, half_life: float) -> float:
    """From 1 to 0: the share of its way that a moving setting has still to go."""
    return 0.5 ** (steps_learned / half_life)


def _value_at(value: Any, steps_learned: int, half_life: float) -> float:
    """A course nears its second number from its first. Given a third, it waits so many half-lives and then arrives in one."""
    if not _is_course(value):
        return value
    first, last, *wait = value
    left = min(max(wait[0] + 1 - steps_learned / half_life, 0), 1) if wait else youth(steps_learned, half_life)
    return last + (first - last) * left


def _is_course(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) in (2, 3)

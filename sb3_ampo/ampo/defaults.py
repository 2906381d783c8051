"""What an option that is left at None means.

It follows from the spaces, the number of envs and the steps learned from, and never from an env's name or from the
budget. So a run may be cut into pieces, or have no end.
"""

import math
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_ampo.common.configuration import MIN_STEPS_PER_ENV
from sb3_ampo.common.extractors import is_large_image
from sb3_ampo.spaces.components import DEFAULT_BINS, is_continuous
from sb3_ampo.spaces.structure import named_leaves

# Of the critic's rate. The scores start each fit close to their target, where the optimizer's noise counts for much.
LEAST_SCORE_SHARE = 0.2
# The numbers in an observation from which each larger set of defaults holds.
_MEDIUM_ENTRIES, _RICH_ENTRIES = 8, 256
_FRAME_SIDE = 64
_PLENTY = 8  # times the usual rollout
AVERAGING_STEPS = 256


class Glide(NamedTuple):
    """A value that moves from ``start`` to ``end``, and has gone half of the remaining way after each ``half_life`` steps."""

    start: float
    end: float
    half_life: float

    def __call__(self, n_steps: int) -> float:
        return self.end + (self.start - self.end) * 0.5 ** (n_steps / self.half_life)


def constant(value: float) -> Glide:
    return Glide(value, value, 1)


class Defaults(NamedTuple):
    """The fields' own values are those of format 1, under which its models go on."""

    learning_rate: Glide = constant(3e-3)
    score_share: float = LEAST_SCORE_SHARE  # of the critic's rate, as long as that gives no more than `score_rate`
    score_rate: float = 6e-4
    gae_lambda: float = 0.95
    divergence: Glide = constant(0.02)  # under `entropy`
    reach: float = 1.0  # the cap on a solved step; see `Stepper.choose`
    rollout_size: int = 512
    rollout_growth: Glide = constant(1)  # rounded to a power of two
    min_steps_per_env: int = MIN_STEPS_PER_ENV
    batch_size: int = 256
    largest_batch: int = 256  # for long rollouts
    n_epochs: int = 4
    critic_effort: Glide = constant(1)  # the critic's epochs, as a multiple of `n_epochs`
    replay_size: int = 16_384
    replay_bytes: int = 256 * 2**20
    stretch_length: int | None = None  # replay is drawn in stretches of this length, or else in whole rollouts
    robustness: Glide = constant(0)  # the share of the critic's sampled error that goes into the target
    averaging: Glide = constant(0)  # the share of the acting policy that outlasts `AVERAGING_STEPS`; see `averaging.py`
    caution: float = 0.0  # see `Backup`
    score_decay: float | None = 0.03  # None is solved from the floor
    entropy_floor: Glide = constant(0.5)  # as a share of the largest possible entropy
    entropy_ceiling: Glide = constant(1)  # above it the scores are slowly sharpened
    max_decay: float = 0.2  # where one action is clearly best, the floor gives way
    stray_share: float = 0.007  # under `entropy`, what the bound on gaps leaves to all but the best choice
    max_reward: float = math.inf  # in units of the returns' running size. If a larger one is real, that size soon catches up
    max_disagreement: float = math.inf  # beyond it, replay is dropped; see `Batch.disagreement`
    n_bins: int = DEFAULT_BINS
    critic: str = "dueling"
    score_widths: tuple[int, ...] = (64, 64)
    critic_widths: tuple[int, ...] = (64, 64)

    def score_learning_rate(self, critic_rate: float) -> float:
        return max(LEAST_SCORE_SHARE * critic_rate, min(self.score_share * critic_rate, self.score_rate))


FORMAT_1 = Defaults()
SMALL = Defaults(
    learning_rate=Glide(3e-3, 6e-4, 25_000),
    score_share=1.0,
    largest_batch=4096,
    critic_effort=Glide(1, 2, 100_000),
    replay_size=100_000,
    stretch_length=128,
    score_decay=None,
    entropy_floor=Glide(0.5, 0.1, 20_000),
    entropy_ceiling=Glide(1, 0.12, 30_000),
    max_reward=100.0,
    max_disagreement=6.0,
)
MEDIUM = SMALL._replace(
    learning_rate=Glide(1e-3, 4e-4, 20_000),
    divergence=Glide(0.02, 0.003, 50_000),
    reach=3.0,
    critic_effort=constant(4),
    replay_size=200_000,
    critic_widths=(128, 128),
    max_disagreement=10.0,
)
# Where observations are rich, the critic's errors would steer the policy. So the target comes to lean on sampled returns,
# and the rollouts grow to average their noise.
RICH = SMALL._replace(
    learning_rate=Glide(1.2e-2, 3e-4, 280_000),
    score_share=LEAST_SCORE_SHARE,
    gae_lambda=0.75,
    divergence=Glide(0.025, 0.01, 50_000),
    reach=1.5,
    rollout_growth=Glide(1, 8, 50_000),
    largest_batch=512,
    critic_effort=constant(1),
    replay_size=16_384,
    robustness=Glide(0, 1, 15_000),
    max_decay=0.1,
    entropy_floor=Glide(0.8, 0.03, 280_000),
    entropy_ceiling=constant(1),
    stray_share=1e-5,
    score_widths=(128, 64),
    critic_widths=(128, 64),
)
# A CNN takes the same course, at a lower rate and with less entropy.
CONVOLUTIONAL = SMALL._replace(
    learning_rate=Glide(3e-3, 1e-3, 100_000),
    score_share=LEAST_SCORE_SHARE,
    gae_lambda=0.8,
    divergence=Glide(0.03, 0.007, 80_000),
    reach=1.5,
    rollout_growth=Glide(1, 8, 100_000),
    largest_batch=256,
    critic_effort=constant(1),
    replay_size=16_384,
    robustness=Glide(0, 1, 30_000),
    max_decay=0.03,
    entropy_floor=Glide(0.4, 0.1, 150_000),
    entropy_ceiling=constant(1),
)
FRAMES = CONVOLUTIONAL._replace(
    learning_rate=Glide(1e-3, 2.5e-4, 50_000),
    score_share=1.0,
    gae_lambda=0.9,
    rollout_growth=constant(1),
    n_epochs=2,
    replay_bytes=64 * 2**20,
)
JOINT = MEDIUM._replace(
    learning_rate=Glide(3e-4, 1e-4, 200_000),
    score_share=2.5,
    score_rate=7.5e-4,
    gae_lambda=0.9,
    divergence=Glide(0.06, 0.008, 90_000),
    reach=10.0,
    rollout_size=256,
    largest_batch=512,
    n_epochs=8,
    critic_effort=Glide(1, 4, 500),
    stretch_length=64,
    averaging=Glide(0, 0.93, 15_000),
    caution=0.5,
    entropy_floor=Glide(0.7, 0.25, 55_000),
    entropy_ceiling=constant(1),
    stray_share=4e-4,
    max_disagreement=20.0,  # a body that falls into a new posture surprises the critic too
    n_bins=9,
    critic="joint",
)


def choose_defaults(observation_space: spaces.Space, action_space: spaces.Space, policy: Any, version: int) -> Defaults:
    """:param policy: the policy's class
    :param version: the format whose defaults are wanted
    """
    if version == 1:
        return FORMAT_1
    shapes = [leaf.shape or () for leaf in named_leaves(observation_space).values()]
    n_entries = sum(map(math.prod, shapes))
    if any(len(shape) == 3 and sorted(shape)[1] >= _FRAME_SIDE for shape in shapes):
        defaults = FRAMES
    elif policy.convolutional or any(map(is_large_image, shapes)):
        defaults = CONVOLUTIONAL
    elif is_continuous(action_space) and math.prod(action_space.shape or ()) > 1:
        defaults = JOINT
    else:
        defaults = RICH if n_entries >= _RICH_ENTRIES else MEDIUM if n_entries >= _MEDIUM_ENTRIES else SMALL
    return _with_memory(defaults) if policy.recurrent else defaults


def _with_memory(defaults: Defaults) -> Defaults:
    """A gradient can reach back only as far as a rollout goes, and the critic's fit alone teaches the LSTM."""
    effort = constant(4) if defaults is SMALL else defaults.critic_effort
    return defaults._replace(min_steps_per_env=64, stretch_length=64, critic_effort=effort)


def sized_for(defaults: Defaults, n_envs: int, steps_learned: int) -> Defaults:
    """With this run's rollout. One that many envs make longer than it needs to be gets fewer passes."""
    if defaults is FORMAT_1:
        return defaults
    wanted = defaults.rollout_size * 2 ** round(math.log2(defaults.rollout_growth(steps_learned)))
    size = max(wanted, n_envs * defaults.min_steps_per_env)
    # Such a rollout is varied enough for the dueling critic without more replay.
    plentiful = size >= _PLENTY * wanted and defaults.critic == "dueling"
    return defaults._replace(
        rollout_size=size,
        critic_effort=constant(1) if plentiful else defaults.critic_effort,
        stretch_length=defaults.stretch_length and defaults.stretch_length * (size // wanted),
        n_epochs=math.ceil(defaults.n_epochs * wanted / size),
        batch_size=min(max(defaults.batch_size, size // 4), defaults.largest_batch),
    )

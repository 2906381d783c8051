"""How far an update moves the policy: the step size, and the movement that resulted."""

import math
from dataclasses import dataclass
from functools import partial

import torch as th
from stable_baselines3.common.logger import Logger

from sb3_ampo.common.policies import ProjectionPolicy
from sb3_ampo.descent import step_for_divergence
from sb3_ampo.learning.guard import NON_FINITE_UPDATE
from sb3_ampo.learning.table import PolicyTable
from sb3_ampo.mirror_maps import Entropy
from sb3_ampo.mirror_maps.base import centre
from sb3_ampo.schedules import Divergence, StepSchedule

# The divergence moved is noisy, so the correction follows it slowly and within limits.
_CORRECTION_RATE = 0.25
_MAX_CORRECTION = 4.0


@dataclass(frozen=True)
class Step:
    size: float  # η
    wanted: float = 0.0  # the divergence that it was solved for, if any
    capped: bool = False


@dataclass(frozen=True)
class Stepper:
    """One update's step control. For a divergence, η is a second-order estimate times a correction from earlier updates."""

    policy: ProjectionPolicy
    schedule: StepSchedule
    amount: float  # what the schedule gives now: η, or the divergence wanted of it
    correction: float

    def choose(self, old: PolicyTable, q_values: th.Tensor, spread: float, reach: float = 1.0) -> Step:
        """η_t.

        :param spread: the typical size of an advantage in ``q_values``
        :param reach: by how many score units a solved step may move an action with that advantage
        """
        step = Step(self.amount)
        if isinstance(self.schedule, Divergence):
            mirror_map, centred = self.policy.mirror_map, partial(old.layout.each, centre)
            estimate = step_for_divergence(mirror_map, old.probabilities, q_values, old.state_weights, self.amount, centred)
            size, cap = self.correction * estimate, reach * self.policy.score_unit / spread if spread > 0 else 0.0
            step = Step(min(size, cap), self.amount, size > cap)
        if not (q_values.isfinite().all() and math.isfinite(step.size)):
            raise ValueError(NON_FINITE_UPDATE)
        return step

    def review(self, logger: Logger, step: Step, old: PolicyTable, new_scores: th.Tensor) -> float:
        """Log what the step did, and return the correction for the next one."""
        moved = log_movement(logger, self.policy, old, new_scores)
        if not math.isfinite(moved):
            raise ValueError(NON_FINITE_UPDATE)
        logger.record("train/step_size", step.size)
        return self.next_correction(step, moved)

    def next_correction(self, step: Step, moved: float) -> float:
        if moved == 0 or step.wanted == 0 or (step.capped and moved < step.wanted):
            return self.correction  # a larger correction would not have moved the policy further
        correction = self.correction * math.pow(step.wanted / moved, _CORRECTION_RATE)
        return min(max(correction, 1 / _MAX_CORRECTION), _MAX_CORRECTION)


def log_movement(logger: Logger, policy: ProjectionPolicy, old: PolicyTable, new_scores: th.Tensor) -> float:
    """Log what the update did to the policy, and return the divergence moved."""
    new = PolicyTable.of(policy, new_scores, old.legal, old.state_weights)
    after, before = new.probabilities.double(), old.probabilities.double()
    moved = max(old.mean(policy.mirror_map.divergence(after, before, old.dual.double())), 0.0)
    entropy = old.entropy(new.probabilities)
    # Sparse maps can make the true KL infinite, so there its logarithms are floored.
    kl = moved if type(policy.mirror_map) is Entropy else old.mean(after * ((after + 1e-8) / (before + 1e-8)).log())
    logger.record("train/divergence", moved)
    logger.record("train/approx_kl", kl)
    logger.record("train/entropy", entropy)
    logger.record("train/entropy_loss", -entropy)
    logger.record("train/support_size", old.mean(new.probabilities > 0) / policy.layout.n_components)
    return moved

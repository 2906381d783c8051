"""How far an update moves the policy: the step size, and the movement that resulted."""

import math
from typing import NamedTuple

import torch as th
from stable_baselines3.common.logger import Logger
from torch import nn

from sb3_ampo.learning.guard import NON_FINITE_UPDATE
from sb3_ampo.learning.heads import Head
from sb3_ampo.schedules import Divergence, StepSchedule

# The divergence moved is noisy, so the correction follows it slowly and within limits.
_CORRECTION_RATE = 0.25
_MAX_CORRECTION = 4.0
_MOST_RESTRAINT = 4.0  # so that one huge reward, or costs that have fallen for good, cannot stall the policy


class Request(NamedTuple):
    """What a schedule asks of one update."""

    amount: float  # η, or else the divergence that it is to be solved for
    is_divergence: bool

    def times(self, share: float) -> "Request":
        return self._replace(amount=share * self.amount)


class Step(NamedTuple):
    size: float  # η
    wanted: float = 0.0  # the divergence that it was solved for, if any
    capped: bool = False


class StepControl(nn.Module):
    """The run's clocks, and its step sizes. For a divergence, η is a second-order estimate times a learned correction."""

    iterations: th.Tensor
    steps_learned: th.Tensor  # unlike `num_timesteps`, `learn` never resets it
    confidence: th.Tensor  # 1, but for the time after cloning in which the critic has yet to prove itself
    correction: th.Tensor
    peak_advantage: th.Tensor  # the largest that a typical advantage has lately been, in rewards

    def __init__(self) -> None:
        super().__init__()
        for name, start in {
            "iterations": 0,
            "steps_learned": 0,
            "confidence": 1,
            "correction": 1,
            "peak_advantage": 0,
        }.items():
            self.register_buffer(name, th.tensor(start, dtype=th.float64))

    @property
    def n_iterations(self) -> int:
        return int(self.iterations)

    @property
    def n_learned(self) -> int:
        return int(self.steps_learned)

    @property
    def trust(self) -> float:
        """The share of a full step that an update takes. A divergence is the square of a distance."""
        return self.confidence.item() ** 2

    def advance(self, n_steps: int) -> None:
        self.iterations += 1
        self.steps_learned += n_steps

    def forget(self, share: float) -> None:
        """Count this share of the steps as never learned, so that the settings go back to those of a younger run."""
        self.steps_learned *= 1 - share
        self.peak_advantage *= 1 - share  # the shock of a change raises it, just when long steps are needed

    def give_head_start(self, settings: dict[str, float], share: float = 1.0) -> None:
        """A policy that starts out skilled needs the settings of an older run, or their noise would undo its skill."""
        self.steps_learned.clamp_(min=share * settings.get("head_start", 0) * settings.get("half_life", 0))

    def note_cloning(self) -> None:
        """A critic that has learned only noise would wreck the clone, so the policy waits for evidence."""
        self.confidence.zero_()

    def weigh(self, predicted: th.Tensor, observed: th.Tensor, needed: float) -> None:
        """Gain confidence from a critic whose advantages predict those of returns that it has not been fitted to.

        The evidence is the square of their covariance's z-score, less the 1 that chance would give.
        """
        products = (predicted - predicted.mean()).double() * (observed - observed.mean())
        z = (products.sum() / products.norm()).nan_to_num(0).clamp(min=0).item()
        self.confidence.add_(max(z**2 - 1, 0) / needed if needed else 1).clamp_(max=1)

    def request(self, schedule: StepSchedule, progress_remaining: float) -> Request:
        return Request(self.trust * schedule(progress_remaining, self.n_iterations), isinstance(schedule, Divergence))

    def restraint(self, advantage: float, kept: float) -> float:
        """From 1/4 to 1: a typical advantage as a share of its peak, of which this update keeps the share ``kept``.

        Once a task is solved its advantages shrink to the critic's noise, and normalising would make full steps of that.
        """
        if not 0 < advantage < math.inf:
            return 1.0
        return advantage / self.peak_advantage.mul_(kept).clamp_(advantage, _MOST_RESTRAINT * advantage).item()

    def choose(self, request: Request, old: Head, q_values: th.Tensor, spread: float, reach: float = 1.0) -> Step:
        """η_t.

        :param spread: the typical size of an advantage in ``q_values``
        :param reach: by how many score units a solved step may move an action with that advantage
        """
        step = Step(request.amount)
        if request.is_divergence and request.amount > 0:
            size = self.correction.item() * old.step_for(q_values, request.amount)
            # States with one legal action shrink the spread, which would loosen the cap at all the others.
            cap = reach * math.sqrt(old.share_with_a_choice()) * old.score_unit() / spread if spread > 0 else 0.0
            step = Step(min(size, cap), request.amount, size > cap)
        if not (q_values.isfinite().all() and math.isfinite(step.size)):
            raise ValueError(NON_FINITE_UPDATE)
        return step

    def review(self, logger: Logger, step: Step, old: Head, new_scores: th.Tensor) -> None:
        """Log what the step did, and correct the next one by it."""
        movement = old.movement(new_scores)
        if not math.isfinite(movement["divergence"]):
            raise ValueError(NON_FINITE_UPDATE)
        if self.trust < 1:
            logger.record("train/trust", self.trust)
        wanted = {"divergence_wanted": step.wanted} if step.wanted else {}
        for name, value in (movement | wanted | {"entropy_loss": -movement["entropy"], "step_size": step.size}).items():
            logger.record(f"train/{name}", value)
        self.correct(step, movement["divergence"])

    def correct(self, step: Step, moved: float) -> None:
        # Where the cap held, a larger correction would not have moved the policy further.
        if moved > 0 and step.wanted > 0 and not (step.capped and moved < step.wanted):
            self.correction.mul_((step.wanted / moved) ** _CORRECTION_RATE).clamp_(1 / _MAX_CORRECTION, _MAX_CORRECTION)

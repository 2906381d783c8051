"""Step-size schedules, and the strings that name them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from sb3_ampo.parsing import number, split_choice

# Far beyond the step at which any policy turns greedy, and far below float32's overflow.
MAX_STEP_SIZE = 1e20


class StepSchedule(ABC):
    """A step size for each update. The built-in ones print as the string that names them."""

    @abstractmethod
    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        """:param progress_remaining: from 1 down to 0, as in SB3
        :param iteration: how many updates came before this one
        """


@dataclass(frozen=True)
class Constant(StepSchedule):
    value: float

    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        return self.value

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Linear(StepSchedule):
    """From ``start`` down to zero at the end of ``learn``."""

    start: float

    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        return self.start * max(progress_remaining, 0.0)

    def __str__(self) -> str:
        return f"lin_{self.start}"


@dataclass(frozen=True)
class Geometric(StepSchedule):
    """min(start · ratio^iteration, cap), the schedule under which convergence is linear."""

    start: float
    ratio: float
    cap: float = MAX_STEP_SIZE

    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        exponent = math.log(self.start) + iteration * math.log(self.ratio)  # the power itself would overflow
        return self.cap if exponent >= math.log(self.cap) else math.exp(exponent)

    def __str__(self) -> str:
        return f"geometric:{self.start},{self.ratio},{self.cap}"


@dataclass(frozen=True)
class Divergence(StepSchedule):
    """Gives the Bregman divergence by which to move the policy. The algorithm solves for the step size."""

    target: StepSchedule

    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        return self.target(progress_remaining, iteration)

    def __str__(self) -> str:
        return f"divergence:{self.target}"


@dataclass(frozen=True)
class _FromFunction(StepSchedule):
    function: Callable[[float], float]
    argument: str

    def __call__(self, progress_remaining: float, iteration: int = 0) -> float:
        value = self.function(max(progress_remaining, 0.0))
        return number(f"The value of the {self.argument} schedule", value, high=MAX_STEP_SIZE)


ScheduleLike: TypeAlias = float | str | StepSchedule | Callable[[float], float]


def make_schedule(spec: ScheduleLike, argument: str = "step_size") -> StepSchedule:
    """A number, ``"lin_x"``, ``"geometric:start,ratio[,cap]"``, ``"divergence:x"``, or a function of progress.

    :param argument: the name that errors use
    """
    if is_builtin(spec):
        spec = str(spec)  # so that objects pass the same checks as strings
    if isinstance(spec, StepSchedule):
        return spec
    if callable(spec):
        return _FromFunction(spec, argument)
    text = "".join(str(spec).split()).lower()
    match split_choice(text):
        case ("geometric", [*values]) if len(values) in (2, 3):
            name = f"Each number in {argument} 'geometric:start,ratio[,cap]'"
            return Geometric(*(number(name, value, 0, MAX_STEP_SIZE, above=True) for value in values))
        case ("divergence", [_, *_]) if text.count("divergence") == 1:
            return Divergence(make_schedule(text.partition(":")[2], argument))
    try:
        if text.startswith(("lin_", "lin-")):
            return Linear(number(argument, text[4:], high=MAX_STEP_SIZE))
        return Constant(number(argument, spec, high=MAX_STEP_SIZE))
    except ValueError:
        raise ValueError(
            f"{argument} must be a number from 0 to {MAX_STEP_SIZE:g}, 'lin_x', 'geometric:start,ratio[,cap]', "
            f"{'' if argument != 'step_size' else repr('divergence:x') + ', '}or a function of progress; got {spec!r}"
        ) from None


def is_builtin(schedule: object) -> bool:
    """Whether ``str(schedule)`` rebuilds it."""
    if isinstance(schedule, Divergence):
        return is_builtin(schedule.target)
    return type(schedule) in (Constant, Linear, Geometric)

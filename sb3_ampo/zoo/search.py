"""The spaces that the Zoo's tuning searches. Each is laid around a built model, so it always holds that model's settings."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from optuna import Trial

from sb3_ampo.experiments.agents import algorithm_class
from sb3_ampo.npg import NPGLogLinear

_ORACLES = ("least_squares", "lstd")
_ROLLOUTS, _LEAST_STEPS_PER_ENV = (128, 2048), 8  # a rollout is counted over all envs


@dataclass(frozen=True)
class _Axis:
    """One option, searched on a logarithmic scale from ``low`` to ``high``, which are whole numbers if it is.

    :param form: what is searched: the ``"value"``, ``"one_minus"`` it, its ``"log2"``, or the ``"divergence"`` of a step
    :param adaptive: whether the option's default is a rule and not a number, so that a trial must be able to keep it
    """

    option: str
    low: float
    high: float
    form: str = "value"
    adaptive: bool = False

    @property
    def parameter(self) -> str:
        return {"value": self.option, "divergence": "divergence"}.get(self.form, f"{self.form}_{self.option}")

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int)

    def value_at(self, point: Any) -> Any:
        if self.form == "divergence":
            return f"divergence:{point:.4g}"
        return 2**point if self.form == "log2" else round(1 - point, 12) if self.form == "one_minus" else point

    def point_of(self, value: Any) -> Any:
        """None for a value that is not on the axis."""
        if self.adaptive or not isinstance(value, int | float):
            return None
        point = math.log2(value) if self.form == "log2" else 1 - value if self.form == "one_minus" else value
        if point <= 0 or (self.whole and point != round(point)):
            return None
        return round(point) if self.whole else point

    def around(self, point: Any) -> "_Axis":
        """Widened, if need be, to leave room on both sides of a point."""
        if point is None:
            return self
        below, above = (point - 1, point + 1) if self.form == "log2" else (point / 2, point * 2)
        low, high = min(self.low, below), max(self.high, min(above, 1.0) if self.form == "one_minus" else above)
        return replace(self, low=max(int(low), 1), high=int(high)) if self.whole else replace(self, low=low, high=high)

    def suggest(self, trial: Trial) -> Any:
        if self.whole:
            return trial.suggest_int(self.parameter, int(self.low), int(self.high), log=self.form != "log2")
        return trial.suggest_float(self.parameter, self.low, self.high, log=True)


def _shared_axes(n_envs: int = 1) -> list[_Axis]:
    fewest, most = (round(math.log2(max(size / n_envs, _LEAST_STEPS_PER_ENV))) for size in _ROLLOUTS)
    return [
        _Axis("gamma", 0.001, 0.05, "one_minus"),
        _Axis("gae_lambda", 0.01, 0.5, "one_minus"),
        _Axis("n_steps", fewest, max(most, fewest + 3), "log2"),
        _Axis("step_size", 0.002, 0.2, "divergence", adaptive=True),
    ]


# No policy_kwargs: the Zoo would replace the config's with them, not merge the two.
_NEURAL_AXES = [
    _Axis("learning_rate", 1e-4, 1e-2),
    _Axis("batch_size", 6, 9, "log2"),
    _Axis("n_epochs", 2, 16),
    _Axis("replay_ratio", 4.0, 128.0),
    _Axis("score_decay", 0.002, 0.15, adaptive=True),
]
_LINEAR_AXES = [_Axis("ridge", 1e-6, 1e-2)]


class SearchSpace:
    """Where the model's value is not a point of an axis, the parameter ``keep_<option>`` lets a trial leave it as it is.

    :param fixed: the options that are not to be searched
    """

    def __init__(self, model: Any, fixed: Collection[str] = ()) -> None:
        linear = isinstance(model, NPGLogLinear)
        axes = [*_shared_axes(model.n_envs), *(_LINEAR_AXES if linear else _NEURAL_AXES)]
        axes = [axis for axis in axes if hasattr(model, axis.option) and axis.option not in fixed]
        self.points = {axis.option: axis.point_of(getattr(model, axis.option)) for axis in axes}
        self.axes = [axis.around(self.points[axis.option]) for axis in axes]
        self.oracle = model.oracle if linear and "oracle" not in fixed and model.oracle in _ORACLES else None
        if linear and model.oracle not in _ORACLES:  # the third oracle has no ridge
            self.axes = [axis for axis in self.axes if axis.option != "ridge"]

    def start(self) -> dict[str, Any]:
        """The parameters of the trial that has the model's own settings."""
        start: dict[str, Any] = {"oracle": self.oracle} if self.oracle else {}
        for axis in self.axes:
            point = self.points[axis.option]
            start |= {f"keep_{axis.option}": True} if point is None else {axis.parameter: point}
        return start

    def sample(self, trial: Trial, *_env_facts: Any) -> dict[str, Any]:
        parameters: dict[str, Any] = {"oracle": trial.suggest_categorical("oracle", _ORACLES)} if self.oracle else {}
        for axis in self.axes:
            if self.points[axis.option] is not None or not trial.suggest_categorical(f"keep_{axis.option}", (True, False)):
                parameters[axis.parameter] = axis.suggest(trial)
        return to_options(parameters)


def to_options(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as the agent's arguments."""
    axes = [axis for axis in (*_shared_axes(), *_NEURAL_AXES, *_LINEAR_AXES) if axis.parameter in sampled_params]
    options = {axis.option: axis.value_at(sampled_params[axis.parameter]) for axis in axes}
    return options | ({"oracle": sampled_params["oracle"]} if "oracle" in sampled_params else {})


def sample_anywhere(algorithm: str, trial: Trial, *_env_facts: Any) -> dict[str, Any]:
    return _usual_space(algorithm).sample(trial)


@cache
def _usual_space(algorithm: str) -> SearchSpace:
    """For a caller that shows the sampler no env. The manager lays its own around a model of the env that is tuned."""
    agent: Any = algorithm_class(algorithm)
    return SearchSpace(agent(next(iter(agent.policy_aliases)), "CartPole-v1", device="cpu"))

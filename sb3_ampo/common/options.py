"""An agent's options: each is checked whenever it is set, and read afresh whenever it is used."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Generic, TypeVar

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.parsing import number, refuse_unknown
from sb3_ampo.schedules import Divergence, ScheduleLike, is_builtin, make_schedule

Value = TypeVar("Value")

_OWN_EXPLORATION = "an entropy floor and curiosity set how Box actions are explored"
PPO_ONLY = {
    "clip_range": "step_size, such as step_size='divergence:0.03', limits how far an update moves the policy",
    "target_kl": "use step_size='divergence:x'",
    "clip_range_vf": "the critic normalises its own targets, so there is nothing to clip",
    "vf_coef": "the critic has a fit of its own, so there is no loss to weigh; learning_rate and replay_ratio control it",
    "use_sde": _OWN_EXPLORATION,
    "sde_sample_freq": _OWN_EXPLORATION,
}
SB3_ARGUMENTS = inspect.signature(OnPolicyAlgorithm).parameters.keys() - {"policy", "env", "_init_setup_model"}
# The values at which PPO itself leaves these features off.
_SWITCHED_OFF = {"target_kl": None, "clip_range_vf": None, "use_sde": False, "sde_sample_freq": -1}


class Option(Generic[Value]):
    """An attribute of a model. The model's ``__dict__`` shows the value in force, which is where trackers look.

    :param check: takes the name and a value, and returns the clean value or raises
    :param optional: whether None passes unchecked
    :param default: takes the model, and gives what None reads as
    :param apply: takes a model that is set up, and a value that is being assigned to it. It may refuse
    :param fixed: whether the weights depend on it, so that it cannot change once they exist
    """

    def __init__(
        self,
        check: Callable[[str, Any], Any] = lambda name, value: value,
        *,
        optional: bool = False,
        default: Callable[[Any], Value] | None = None,
        apply: Callable[[Any, Any], object] | None = None,
        fixed: bool = False,
    ) -> None:
        self.check, self.optional, self.default = check, optional or default is not None, default
        self.apply, self.fixed = apply, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Value:
        if model is None:
            return self  # type: ignore[return-value]
        value = self.given(model)
        return self.default(model) if value is None and self.default is not None else value

    def __set__(self, model: Any, value: Any) -> None:
        value, built = self.clean(value), hasattr(model, "policy")
        if built and self.fixed and value != self.given(model):
            raise ValueError(f"{self.name} cannot change, since the weights were made for it: build a new model")
        if built and self.apply is not None:
            self.apply(model, value)
        given_options(model)[self.name] = value
        if built:
            publish_options(model)

    def given(self, model: Any) -> Any:
        """The value as the user gave it, so None where the default holds."""
        return given_options(model).get(self.name)

    def clean(self, value: Any) -> Any:
        return None if value is None and self.optional else self.check(self.name, value)


class PpoOption(Option[Any]):
    """Refuses an assignment that would have no effect here."""

    def __set__(self, model: Any, value: Any) -> None:
        if hasattr(model, "policy") and not is_switched_off(self.name, value):
            raise AttributeError(_no_such_option(type(model), self.name))
        vars(model)[self.name] = value

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is not None and self.name not in vars(model):
            raise AttributeError(_no_such_option(type(model), self.name))
        return self if model is None else vars(model)[self.name]


def _find_options(agent: type) -> list[Option[Any]]:
    return [option for _, option in inspect.getmembers(agent, lambda member: type(member) is Option)]


options_of: Callable[[type], list[Option[Any]]] = cache(_find_options)


def given_options(model: Any) -> dict[str, Any]:
    """The options as the user gave them. Until the model is set up they lie in its ``__dict__``, where ``load`` writes too."""
    return vars(model).get("_given", vars(model))


def clean_options(model: Any) -> None:
    """Check every option again: SB3's ``load`` writes past the checks."""
    model._given = {option.name: option.clean(option.given(model)) for option in options_of(type(model))}


def publish_options(model: Any) -> None:
    vars(model).update({option.name: option.__get__(model) for option in options_of(type(model))})
    vars(model)["settings_in_force"] = model.settings_in_force


def is_switched_off(name: str, value: Any) -> bool:
    return name in _SWITCHED_OFF and value == _SWITCHED_OFF[name]


def refuse_unknown_arguments(agent: type, arguments: dict[str, Any]) -> None:
    """Refuse what neither ``agent`` nor a class that it extends has an argument for."""
    names = [name for name, value in arguments.items() if not is_switched_off(name, value)]
    for name in names:
        if name in PPO_ONLY:
            raise TypeError(_no_such_option(agent, name))
    # The constructors that users call end in **unknown or **kwargs. SB3's own take more than we accept.
    ours = [base for base in agent.__mro__ if hasattr(base, "algorithm_name")]
    refuse_unknown(agent.__name__, names, optional_arguments(ours), TypeError)


def optional_arguments(classes: Iterable[type]) -> set[str]:
    parameters = [p for cls in classes for p in inspect.signature(cls).parameters.values()]
    return {p.name for p in parameters if p.default is not p.empty and not p.name.startswith("_")}


def _no_such_option(agent: type, name: str) -> str:
    return f"{agent.__name__} has no {name}, which is PPO's: {PPO_ONLY[name]}"


share = partial(number, high=1)


def check_schedule(name: str, spec: ScheduleLike) -> ScheduleLike:
    """A built-in schedule is kept as its string, which outlives any change to our classes."""
    if isinstance(make_schedule(spec, name), Divergence) and name != "step_size":
        raise ValueError(f"{name} cannot be set from a divergence; step_size can")
    return str(spec) if is_builtin(spec) else spec


def check_bins(name: str, n_bins: Any) -> Any:
    """As plain data. The layout checks the counts against the space."""
    return n_bins if np.ndim(n_bins) == 0 else np.ravel(n_bins).tolist()


def check_dict(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a dict; got {value!r}")
    return value


def check_buffer_class(name: str, buffer_class: Any) -> type[MirrorRolloutBuffer]:
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, MirrorRolloutBuffer)):
        raise ValueError(f"{name} must be a subclass of sb3_ampo.common.buffers.MirrorRolloutBuffer")
    return buffer_class

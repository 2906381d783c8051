"""Telling a module that a user has changed from one that a fast path can stand in for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import optimizer as optimizers

_OURS = ("sb3_ampo.", "stable_baselines3.", "torch.nn.modules.", "torch.optim.")


def overrides(module: object, *methods: str) -> bool:
    """Whether a subclass, or the object itself, replaces one of these attributes. ``module`` may be the class."""
    own, ancestors = ([], module.__mro__) if isinstance(module, type) else ([vars(module)], type(module).__mro__)
    foreign = [*own, *(vars(cls) for cls in ancestors if not cls.__module__.startswith(_OURS))]
    return any(name in namespace for namespace in foreign for name in methods)


def stock_method(module: object, name: str) -> Callable[..., Any]:
    """The method that ``module`` would have if nobody had replaced it."""
    owner = next(cls for cls in type(module).__mro__ if cls.__module__.startswith(_OURS) and name in vars(cls))
    return partial(vars(owner)[name], module)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def watches_gradients(module: nn.Module) -> bool:
    """Whether a hook waits for a backward pass, as those of gradient loggers do."""
    on_weights = any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in module.parameters())
    return on_weights or any(part._backward_hooks or part._backward_pre_hooks for part in module.modules())


def watches_steps(optimizer: optimizers.Optimizer) -> bool:
    """Whether a hook, a scheduler or a subclass waits for a call of ``step``."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks
    return bool(own or shared) or overrides(optimizer, "step")


def is_stock(module: nn.Module) -> bool:
    """Whether it and all its parts compute what their classes in this package, SB3 or torch do."""
    return all(
        type(part).__module__.startswith(_OURS) and not has_hooks(part) and not overrides(part, "forward", "outputs")
        for part in module.modules()
    )

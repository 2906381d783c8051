"""An update either completes with finite weights, or changes nothing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th

NON_FINITE_UPDATE = "An update produced NaN or infinity, and was undone. Lower learning_rate or step_size"
# The square of anything larger overflows float32.
_HUGE = 1e18


@contextmanager
def blaming_huge_observations(observations: Any) -> Iterator[None]:
    """Name the real cause of an update that overflowed."""
    try:
        yield
    except ValueError as error:
        leaves = observations.values() if isinstance(observations, dict) else [observations]
        largest = max(float(np.abs(leaf).max()) for leaf in leaves)
        if str(error) != NON_FINITE_UPDATE or largest < _HUGE:
            raise
        raise ValueError(
            f"An observation of {largest:.3g} made an update overflow, which was undone. Clip or scale it"
        ) from None


@contextmanager
def rollback_on_failure(model: Any) -> Iterator[None]:
    """Restore the model if the block raises, Ctrl-C included, or leaves a weight non-finite.

    That covers all that the model saves through torch, its counters, its generator and the log.
    """
    parts = [attrgetter(name)(model) for name in model._get_torch_save_params()[0]]
    optimizers = [part for part in parts if isinstance(part, th.optim.Optimizer)]
    logger = getattr(model, "_logger", None)  # there is none before the first `learn`
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    mappings = [vars(model), *states, *([] if logger is None else [logger.name_to_value, logger.name_to_excluded])]
    mappings += [mapping for optimizer in optimizers for mapping in (optimizer.state, *optimizer.param_groups)]
    weights = [weight for part in parts if isinstance(part, th.nn.Module) for weight in part.state_dict().values()]
    tensors = weights + [value for state in states for value in state.values() if isinstance(value, th.Tensor)]
    entries, backups = [dict(mapping) for mapping in mappings], [tensor.clone() for tensor in tensors]
    generator = model.rng.bit_generator.state
    try:
        yield
        # A sum is the quickest test.
        if not all(math.isfinite(weight.sum(dtype=th.float64)) for weight in weights if weight.is_floating_point()):
            raise ValueError(NON_FINITE_UPDATE)
    except BaseException:
        for tensor, backup in zip(tensors, backups, strict=True):
            tensor.copy_(backup)
        for mapping, earlier in zip(mappings, entries, strict=True):
            mapping.clear()
            mapping.update(earlier)
        model.rng.bit_generator.state = generator
        model.policy.set_training_mode(False)
        raise

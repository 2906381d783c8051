"""An update either completes with finite weights, or changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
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

    That covers the weights and statistics, the optimizer, the model's counters, its replay, its generator and the log.
    """
    policy, optimizer = model.policy, getattr(model.policy, "optimizer", None)
    logger = getattr(model, "_logger", None)  # there is none before the first `learn`
    mappings = [vars(model), *([] if logger is None else [logger.name_to_value, logger.name_to_excluded])]
    optimizer_state = [] if optimizer is None else list(optimizer.state.values())
    if optimizer is not None:
        mappings += [optimizer.state, *optimizer_state, *optimizer.param_groups]
    weights = [tensor.data for tensor in (*policy.parameters(), *policy.buffers())]
    tensors = weights + [value for state in optimizer_state for value in state.values() if isinstance(value, th.Tensor)]
    entries, backups = [dict(mapping) for mapping in mappings], [tensor.clone() for tensor in tensors]
    replay, generator = copy(model.replay), model.rng.bit_generator.state
    try:
        yield
        if not th.stack([weight.sum(dtype=th.float64) for weight in weights if weight.is_floating_point()]).isfinite().all():
            raise ValueError(NON_FINITE_UPDATE)
    except BaseException:
        for tensor, backup in zip(tensors, backups, strict=True):
            tensor.copy_(backup)
        for mapping, earlier in zip(mappings, entries, strict=True):
            mapping.clear()
            mapping.update(earlier)
        model.replay, model.rng.bit_generator.state = replay, generator
        policy.set_training_mode(False)
        raise

"""An update either completes with finite weights, or changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn


@contextmanager
def rollback_on_failure(policy: nn.Module) -> Iterator[None]:
    """Restore the policy and its optimizer if the block raises, Ctrl-C included, or leaves a weight non-finite."""
    optimizer = getattr(policy, "optimizer", None)
    optimizer_state = {} if optimizer is None else optimizer.state
    weights = [tensor.data for tensor in (*policy.parameters(), *policy.buffers())]
    moments = [value for state in optimizer_state.values() for value in state.values() if isinstance(value, th.Tensor)]
    had_state = set(optimizer_state)
    backups = [tensor.clone() for tensor in weights + moments]
    try:
        yield
        if not th.cat([weight.ravel() for weight in weights if weight.is_floating_point()]).isfinite().all():
            raise ValueError(NON_FINITE_UPDATE)
    except BaseException:
        for tensor, backup in zip(weights + moments, backups, strict=True):
            tensor.copy_(backup)
        for parameter in set(optimizer_state) - had_state:
            del optimizer_state[parameter]
        raise


NON_FINITE_UPDATE = "An update produced NaN or infinity, and was undone. Lower learning_rate or step_size"

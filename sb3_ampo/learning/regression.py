"""How much of one quantity a linear fit on others explains."""

import torch as th

_RIDGE = 1e-3


def explained_shares(inputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Of each target's variance. Both are centred, and have a row for each sample."""
    covariance, cross = inputs.T @ inputs, inputs.T @ targets
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
    return (cross * th.linalg.solve(covariance, cross)).sum(0) / (targets.square().sum(0) + 1e-12)

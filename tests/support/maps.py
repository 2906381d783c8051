import numpy as np
import torch as th

from sb3_ampo.mirror_maps import MirrorMap

BUILT_IN = ["entropy", "l2", "tsallis:0.5", "tsallis:1.5", "tsallis:1.2", "tsallis:3", "hyperbolic:1"]


class Softplus(MirrorMap):
    """A user's map with no zeros, whose inverse is singular at 0."""

    def potential(self, u):
        return th.logaddexp(u, th.zeros_like(u))

    def inverse(self, p):
        return th.log(th.expm1(p))


class ShiftedExp(MirrorMap):
    """A user's map that crosses zero."""

    def potential(self, u):
        return th.exp(u) - 0.5

    def inverse(self, p):
        return th.log(p + 0.5)


class ArrayExp(MirrorMap):
    """``ShiftedExp`` in operators that arrays and tensors share, with the slope left to autograd."""

    accepts_numpy = True

    def potential(self, u):
        return np.e**u - 0.5

    def inverse(self, p):
        return (th if isinstance(p, th.Tensor) else np).log(p + 0.5)


class ArrayExpWithSlope(ArrayExp):
    def slope(self, p):
        return p + 0.5

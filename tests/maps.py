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

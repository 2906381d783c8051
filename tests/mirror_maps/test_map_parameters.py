"""A map's parameters can change, and gradients reach them."""

import numpy as np
import pytest
import torch as th

from sb3_ampo import exact
from sb3_ampo.mirror_maps import Hyperbolic, MirrorMap, PiecewiseLinear, Tsallis, make_mirror_map

SCORES = th.randn(6, 5, generator=th.Generator().manual_seed(0), dtype=th.float64)
MASK = th.tensor([True, True, False, True, True])


class Offset(MirrorMap):
    def __init__(self, c):
        self.c = c

    def potential(self, u):
        return th.exp(u) - self.c

    def inverse(self, p):
        return th.log(p + self.c)


every_family = pytest.mark.parametrize(
    ("family", "name", "old", "new"),
    [
        (Tsallis, "q", 2.5, 1.5),
        (Tsallis, "q", 1.5, 0.6),
        (Hyperbolic, "b", 5.0, 0.1),
        (PiecewiseLinear, "widths", [0.1, 0.1], [0.7, 1.1]),
        (Offset, "c", 2.0, 0.1),
    ],
)


def behaviour(mirror_map):
    p, dual = mirror_map.project_with_dual(SCORES, MASK)
    return p, dual, mirror_map.h(p), mirror_map.score_unit(5), th.from_numpy(mirror_map.numpy_solver()(SCORES.numpy())[0])


@every_family
@pytest.mark.parametrize("in_place", [False, True])
def test_a_changed_map_equals_a_new_one(family, name, old, new, in_place):
    mirror_map = make_mirror_map(family(th.tensor(old, dtype=th.float64) if in_place else old))
    behaviour(mirror_map)
    if in_place:
        getattr(mirror_map, name).copy_(th.tensor(new, dtype=th.float64))
    else:
        setattr(mirror_map, name, new)
    th.testing.assert_close(behaviour(mirror_map), behaviour(family(new)), atol=3e-6, rtol=0)
    if family is not Offset:
        assert repr(mirror_map) == repr(family(new)) == repr(make_mirror_map(repr(mirror_map)))


@pytest.mark.parametrize(
    ("mirror_map", "name", "value"),
    [
        (Tsallis(1.5), "q", 4),
        (Tsallis(1.5), "q", th.ones(2) / 2),
        (Hyperbolic(1), "b", th.tensor(-1.0)),
        (PiecewiseLinear([1]), "widths", [1, np.nan]),
        (PiecewiseLinear([1]), "widths", "12"),
    ],
)
def test_a_bad_assignment_is_refused(mirror_map, name, value):
    before = repr(mirror_map)
    with pytest.raises(ValueError, match="mirror_map"):
        setattr(mirror_map, name, value)
    assert repr(mirror_map) == before


@every_family
def test_gradients_reach_the_parameters(family, name, old, new):
    def outputs(scores, parameter):
        mirror_map = family(parameter)
        p = mirror_map.project(scores, MASK)
        return p, mirror_map.h(p[:, MASK]), mirror_map.divergence(p, th.full_like(p, 0.2))

    parameter = th.tensor(new, dtype=th.float64, requires_grad=True)
    assert th.autograd.gradcheck(outputs, (SCORES[:3].clone().requires_grad_(), parameter))
    assert th.autograd.grad(outputs(SCORES, parameter)[0].square().sum(), parameter)[0].abs().min() > 1e-3


def test_gradient_descent_recovers_a_maps_parameter():
    wanted, mirror_map = Tsallis(1.7).project(SCORES.float()), Tsallis(th.nn.Parameter(th.tensor(1.2)))
    optimizer = th.optim.Rprop([mirror_map.q])
    for _ in range(40):
        optimizer.zero_grad()
        (mirror_map.project(SCORES.float()) - wanted).square().sum().backward()
        optimizer.step()
    assert mirror_map.q.item() == pytest.approx(1.7, abs=1e-3)


def test_the_exact_iteration_takes_a_map_with_gradients():
    mdp = exact.random_mdp(4, 3, seed=0)
    learning, fixed = (exact.ampo(mdp, Offset(c), 1.0, 5) for c in (th.tensor(0.5, requires_grad=True), 0.5))
    np.testing.assert_allclose(learning.policies, fixed.policies)
    np.testing.assert_allclose(exact.average_gap_bound(learning), exact.average_gap_bound(fixed))

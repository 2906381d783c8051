import subprocess
import sys
from io import BytesIO

import entmax
import numpy as np
import pytest
import torch as th
from scipy import integrate, optimize, special

from sb3_ampo import AMPO
from sb3_ampo.mirror_maps import L2, Entropy, MirrorMap, Tsallis, make_mirror_map
from sb3_ampo.mirror_maps.root_finding import find_shift
from tests.support.envs import Cue, build
from tests.support.maps import BUILT_IN, ArrayExp, ArrayExpWithSlope, ShiftedExp, Softplus

EXTREME = ["tsallis:0.01", "tsallis:0.9999", "tsallis:1.0001", "tsallis:2.5", "hyperbolic:1e-6", "hyperbolic:1000"]
PIECEWISE = ["piecewise:0.7,0.7,0.7,0.7", "piecewise:0.01,30,0.2,0.001,5", "piecewise:3"]
every_map = pytest.mark.parametrize(
    "mirror_map",
    [make_mirror_map(spec) for spec in [*BUILT_IN, *EXTREME, *PIECEWISE, Softplus(), ShiftedExp()]],
    ids=lambda m: str(m)[:22],
)


def random_scores(seed, *shape, scale=1.0):
    return th.randn(shape, generator=th.Generator().manual_seed(seed), dtype=th.float64) * scale


def random_mask(seed, *shape):
    noise = random_scores(seed + 1000, *shape)
    return (noise > 0) | (noise == noise.amax(-1, keepdim=True))


def by_brent(mirror_map, scores):
    gaps = scores - scores.max()

    def masses(shift):
        return mirror_map.potential((gaps + shift).clamp(min=mirror_map.inverse_at(0.0))).clamp(min=0)

    bracket = mirror_map.inverse_at(0.1 / len(scores)), mirror_map.inverse_at(1.01)
    return masses(
        optimize.brentq(lambda shift: masses(shift).sum().item() - 1, *bracket, xtol=1e-300, rtol=1e-15, maxiter=500)
    )


@every_map
@pytest.mark.parametrize("n_actions", [1, 2, 7, 3000])
def test_projection_matches_scipy_at_every_scale(mirror_map, n_actions):
    scores = random_scores(n_actions, 7, n_actions) * th.tensor([1e-2, 0.3, 1, 10, 1e3, 1e10, 1e30], dtype=th.float64)[:, None]
    mask = random_mask(n_actions, 7, n_actions)
    for row, legal, plain, masked in zip(
        scores, mask, mirror_map.project(scores), mirror_map.project(scores, mask), strict=True
    ):
        assert (plain - by_brent(mirror_map, row)).abs().max() < 1e-6
        assert (masked[legal] - by_brent(mirror_map, row[legal])).abs().max() < 1e-6
        assert (masked[~legal] == 0).all()


@every_map
@pytest.mark.parametrize("seed", range(3))
def test_projection_meets_the_optimality_conditions(mirror_map, seed):
    """∇h(p) − z is one constant on the support, and no smaller off it."""
    scores = random_scores(seed, 200, 6, scale=mirror_map.score_unit(6))
    p = mirror_map.project(scores)
    slack = mirror_map.grad_h(p) - scores
    slack = slack - slack.gather(-1, p.argmax(-1, keepdim=True))
    assert slack[p > 0].abs().max() < 1e-6
    assert (slack[p == 0] > -1e-9).all()


@every_map
@pytest.mark.parametrize("scale", [1e-2, 1, 1e4, 1e30, 1e38])
def test_float32_always_gives_a_distribution(mirror_map, scale):
    scores = (random_scores(0, 12, 2000).clamp(-3, 3) * scale).float()
    scores[0], scores[1, ::2], scores[1, 1::2] = scale, scale, -scale
    mask = random_mask(0, 12, 2000)
    mask[2:4] = False
    mask[2, 5] = mask[3, 7] = mask[3, 1999] = True
    p = mirror_map.project(scores, mask)
    assert p.dtype == th.float32
    assert (p >= 0).all() and (p[~mask] == 0).all()
    th.testing.assert_close(p.sum(-1), th.ones(12))


@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ("entropy", lambda z: z.softmax(-1)),
        ("l2", entmax.sparsemax),
        ("tsallis:1.5", entmax.entmax15),
        ("tsallis:1.2", lambda z: entmax.entmax_bisect(z, 1.2, n_iter=100)),
        ("tsallis:3", lambda z: entmax.entmax_bisect(z, 3.0, n_iter=100)),
    ],
)
def test_agrees_with_entmax(spec, reference):
    scores = random_scores(1, 5, 40, 9)
    th.testing.assert_close(make_mirror_map(spec).project(scores), reference(scores), atol=1e-7, rtol=0)


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:1.5", "hyperbolic:0.3", *PIECEWISE])
def test_root_finder_agrees_with_the_closed_forms(spec):
    mirror_map, scores = make_mirror_map(spec), random_scores(2, 8, 100, scale=2)
    gaps = scores - scores.amax(0)
    th.testing.assert_close(find_shift(mirror_map, gaps, 1e-13), mirror_map.shift(gaps, 1e-13), atol=1e-9, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spec", [*BUILT_IN, ArrayExp(), ArrayExpWithSlope()])
def test_numpy_agrees_with_torch(spec):
    mirror_map = make_mirror_map(spec)
    scores = random_scores(3, 30, 5).masked_fill(~random_mask(3, 30, 5), -np.inf) * th.logspace(-2, 30, 30)[:, None].double()
    expected = mirror_map.project(scores).numpy()
    np.testing.assert_allclose(mirror_map.solve(scores.numpy())[0], expected, atol=1e-9)
    np.testing.assert_allclose([mirror_map.solve(row)[0] for row in scores.numpy()], expected, atol=1e-9)


@pytest.mark.parametrize("mirror_map", [ArrayExp(), ArrayExpWithSlope()])
def test_a_users_map_acts_in_numpy(mirror_map):
    env = Cue()
    model = build(AMPO, env, mirror_map=mirror_map).learn(640)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [0, 2]].min() > 0.8


def test_a_false_claim_to_accept_numpy_is_refused():
    class TorchOnly(ShiftedExp):
        accepts_numpy = True

    with pytest.raises(ValueError, match="sets accepts_numpy, but fails on NumPy arrays"):
        make_mirror_map(TorchOnly())


@pytest.mark.parametrize("spec", [*BUILT_IN, *PIECEWISE, Softplus(), ShiftedExp()])
def test_gradient(spec):
    mirror_map, mask = make_mirror_map(spec), random_mask(4, 3, 5)
    scores = random_scores(4, 3, 5, scale=0.5).requires_grad_()
    assert th.autograd.gradcheck(mirror_map.project, (scores,))
    assert th.autograd.gradcheck(lambda z: mirror_map.project(z, mask), (scores,))


@every_map
def test_h_is_the_integral_of_the_inverse(mirror_map):
    p = th.tensor([0.0, 0.02, 0.28, 0.7], dtype=th.float64)
    if str(mirror_map) == "tsallis:0.01":
        p = p[1:]  # too singular at 0 for quadrature
    breaks = [1e-6, 1e-4, 1 / 16, 1 / 8, 1 / 4, 1 / 2]
    expected = sum(-integrate.quad(mirror_map.inverse_at, end, 1, points=breaks)[0] for end in p.tolist())
    assert mirror_map.h(p).item() == pytest.approx(expected, abs=1e-6)


@every_map
def test_divergence_is_zero_only_at_equality(mirror_map):
    mask = random_mask(5, 50, 4)
    p = mirror_map.project(random_scores(5, 50, 4), mask)
    q, dual = mirror_map.project_with_dual(random_scores(6, 50, 4), mask)
    divergence = mirror_map.divergence(p, q)
    assert (divergence[(p - q).abs().amax(-1) > 1e-3] > 0).all()
    assert mirror_map.divergence(q, q).abs().max() < 1e-12
    th.testing.assert_close(mirror_map.divergence(p, q, dual), divergence)


def test_the_piecewise_family_holds_l2_and_follows_entropy():
    scores = random_scores(9, 50, 4)
    th.testing.assert_close(make_mirror_map("piecewise:0.5,0.25,0.25").project(scores), L2().project(scores))
    halving = make_mirror_map("piecewise:" + ",".join([str(np.log(2))] * 16))
    assert (halving.project(scores) - scores.softmax(-1)).abs().max() < 0.025


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spec", [*BUILT_IN, *PIECEWISE, Softplus(), ShiftedExp(), Tsallis(th.tensor(0.25))])
@pytest.mark.parametrize("n_actions", [1, 2, 7, 2000])
def test_the_solver_for_acting_agrees_with_the_projection(spec, n_actions):
    mirror_map, mask = make_mirror_map(spec), random_mask(3, 12, n_actions)
    scores = random_scores(3, 12, n_actions) * th.tensor([0, 0.01, 0.1, 0.3, 1, 1, 3, 3, 10, 100, 1e4, 1e30])[:, None]
    solve, rows = mirror_map.numpy_solver(), scores.float().masked_fill(~mask, -np.inf).numpy()
    for found in (solve(rows)[0], np.array([solve(row)[0] for row in rows])):
        tolerance = 1e-6 * min(n_actions, 50)  # a table's errors add up over the actions
        np.testing.assert_allclose(found, mirror_map.project(scores.float().double(), mask), atol=tolerance)
        assert (found[~mask] == 0).all()


@pytest.mark.filterwarnings("ignore")  # tracing warns of every constant, and of being deprecated
@pytest.mark.parametrize("spec", [*BUILT_IN, PIECEWISE[1], Softplus(), ShiftedExp()])
def test_a_traced_projection_can_be_saved(spec):
    mirror_map, scores, mask, file = make_mirror_map(spec), random_scores(1, 40, 5, scale=3), random_mask(1, 40, 5), BytesIO()
    # Level scores need no iteration, so a trace that stopped early would be wrong for the others.
    th.jit.save(
        th.jit.trace(lambda z, legal: mirror_map.project(z, legal), (0 * scores[:2], mask[:2]), check_trace=False), file
    )
    th.testing.assert_close(th.jit.load(BytesIO(file.getvalue()))(scores, mask), mirror_map.project(scores, mask))


def test_known_divergences():
    p, q = random_scores(7, 20, 5).softmax(-1), random_scores(8, 20, 5).softmax(-1)
    th.testing.assert_close(Entropy().divergence(p, q), th.as_tensor(special.rel_entr(p.numpy(), q.numpy()).sum(-1)))
    th.testing.assert_close(L2().divergence(p, q), (p - q).square().sum(-1) / 2)


def test_dual_stays_finite_where_the_probability_underflows():
    p, dual = Entropy().project_with_dual(th.tensor([0.0, -1e4]))
    assert p.tolist() == [1, 0]
    assert dual.tolist() == [0, -1e4]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Tsallis : 1.5 ", "tsallis:1.5"),
        ("L2", "l2"),
        ("Piecewise: 1, 3E-1", "piecewise:1.0,0.3"),
        ("tsallis:1", "entropy"),
        ("tsallis:2", "l2"),
    ],
)
def test_spellings(typed, meant):
    assert repr(make_mirror_map(typed)) == meant


@pytest.mark.parametrize(
    "spec",
    [
        "softmax",
        "tsallis",
        "tsallis:0",
        "tsallis:3.1",
        "tsallis:nan",
        "hyperbolic:-1",
        "l2:1",
        None,
        "piecewise",
        "piecewise:1,0",
        "piecewise:1,,2",
        "piecewise:1" + 16 * ",1",
    ],
)
def test_bad_names(spec):
    with pytest.raises(ValueError, match="mirror_map"):
        make_mirror_map(spec)


def test_a_wrong_inverse_is_refused():
    class Mismatched(MirrorMap):
        def potential(self, u):
            return th.exp(2 * u)

        def inverse(self, p):
            return th.log(p)

    with pytest.raises(ValueError, match="its inverse"):
        make_mirror_map(Mismatched())


@pytest.mark.parametrize(("mask", "message"), [([False] * 3, "no legal action"), ([True] * 4, "expected length 3")])
def test_bad_masks(mask, message):
    with pytest.raises(ValueError, match=message):
        L2().project(th.zeros(3), th.tensor(mask))


def test_the_mathematics_loads_without_sb3():
    code = "import sys, sb3_ampo.exact, sb3_ampo.features; assert 'stable_baselines3' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

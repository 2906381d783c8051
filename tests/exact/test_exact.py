import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import optimize, special

from sb3_ampo import exact
from sb3_ampo.mirror_maps import make_mirror_map
from tests.support.maps import BUILT_IN, ShiftedExp

UNIFORM = np.full(16, 1 / 16)


@pytest.fixture(scope="module")
def lake():
    return exact.TabularMDP.from_env(gym.make("FrozenLake-v1"), gamma=0.9)


def geometric(mdp, start=1.0):
    nu = exact.mismatch(mdp)
    return f"geometric:{start},{nu / (nu - 1)}"


def test_frozen_lake_optimal_value(lake):
    assert lake.optimal_value == pytest.approx(0.0688909049, abs=1e-10)


def test_terminal_states_absorb():
    cliff = exact.TabularMDP.from_env(gym.make("CliffWalking-v1"), gamma=0.9)
    assert cliff.optimal_value == pytest.approx(-(1 - 0.9**13) / 0.1)  # 13 steps along the edge


def test_visitation_distributions_give_the_value():
    mdp, rng = exact.random_mdp(6, 3, seed=0), np.random.default_rng(0)
    policy, rho = rng.dirichlet(np.ones(3), 6), rng.dirichlet(np.ones(18)).reshape(6, 3)
    assert mdp.visitation(policy) @ (policy * mdp.rewards).sum(1) / 0.1 == pytest.approx(mdp.start @ mdp.values(policy))
    assert (mdp.state_action_visitation(policy, rho) * mdp.rewards).sum() / 0.1 == pytest.approx(
        (rho * mdp.q_values(policy)).sum()
    )


def test_the_env_samples_the_mdp():
    mdp = exact.random_mdp(4, 2, gamma=0.5, seed=1)
    env, returns = mdp.to_env(max_episode_steps=12), []
    env.reset(seed=0)
    for _ in range(1500):
        env.reset()
        returns.append(sum(0.5**t * env.step(1)[1] for t in range(12)))
    expected = mdp.start @ mdp.values(np.eye(2)[[1] * 4])
    assert np.mean(returns) == pytest.approx(expected, abs=4 * np.std(returns) / 1500**0.5)


@pytest.mark.parametrize("spec", [*BUILT_IN, ShiftedExp()])
def test_each_step_solves_the_proximal_problem(spec):
    mdp, mirror_map = exact.random_mdp(3, 3, seed=2), make_mirror_map(spec)
    trace = exact.ampo(mdp, spec, 0.3, n_iterations=2, ent_coef=0.2)
    for old, new, q_values in zip(trace.policies[1], trace.policies[2], mdp.q_values(trace.policies[1]), strict=True):

        def objective(p, old=old, q_values=q_values):
            p = th.tensor(p)
            return (mirror_map.divergence(p, th.tensor(old)) + 0.3 * 0.2 * mirror_map.h(p)).item() - 0.3 * q_values @ p.numpy()

        simplex = optimize.LinearConstraint(np.ones(3), 1, 1)
        best = optimize.minimize(objective, np.full(3, 1 / 3), bounds=[(1e-12, 1)] * 3, constraints=simplex, tol=1e-13)
        np.testing.assert_allclose(new, best.x, atol=1e-4)


def test_npg_is_the_step_on_theta():
    mdp, features = exact.random_mdp(5, 3, seed=3), np.random.default_rng(3).normal(size=(5, 3, 4))
    trace, theta, x = exact.npg(mdp, features, 0.5, n_iterations=5), np.zeros(4), features.reshape(15, 4)
    for policy in trace.policies:
        np.testing.assert_allclose(policy, special.softmax(features @ theta, axis=1), atol=1e-10)
        d = mdp.state_action_visitation(policy, trace.rho).reshape(15, 1)
        theta += 0.5 * np.linalg.solve(x.T @ (d * x), (d * x).T @ mdp.q_values(policy).ravel())


def test_one_hot_npg_equals_entropy_ampo(lake):
    expected = exact.ampo(lake, "entropy", 2.0, 30).policies
    np.testing.assert_allclose(exact.npg(lake, np.eye(64).reshape(16, 4, 64), 2.0, 30).policies, expected, atol=1e-9)
    np.testing.assert_allclose(exact.npg(lake, None, 2.0, 30).policies, expected, atol=1e-9)


def test_entropy_ampo_on_features_equals_npg():
    mdp, features = exact.random_mdp(5, 3, seed=3), np.random.default_rng(3).normal(size=(5, 3, 4))
    trace = exact.ampo(mdp, "entropy", 0.5, 20, features=features)
    np.testing.assert_allclose(trace.policies, exact.npg(mdp, features, 0.5, 20).policies, atol=1e-12)


@pytest.mark.parametrize("spec", [*BUILT_IN, ShiftedExp()])
def test_ampo_on_features_is_the_papers_regression(spec):
    """Written in the paper's terms: f is fitted whole, by the normal equations, and λ comes from SciPy."""
    mdp, features = exact.random_mdp(5, 3, gamma=0.7, seed=3), np.random.default_rng(3).normal(size=(5, 3, 6))
    trace, mirror_map = exact.ampo(mdp, spec, "geometric:0.5,1.3", 6, features=features), make_mirror_map(spec)
    x, scores, zero, lifted = features.reshape(15, 6), np.zeros((5, 3)), mirror_map.inverse_at(0.0), False

    def masses(u):
        return mirror_map.potential(th.tensor(u).clamp(min=zero)).clamp(min=0).numpy()

    def shift(row):
        bracket = np.array([mirror_map.inverse_at(0.1), mirror_map.inverse_at(1.01)]) - row.max()
        return optimize.brentq(lambda candidate: masses(row + candidate).sum() - 1, *bracket, xtol=1e-14)

    for policy, step, error in zip(trace.policies, trace.step_sizes, trace.errors, strict=False):
        shifts = np.array([[shift(row)] for row in scores])
        np.testing.assert_allclose(policy, masses(scores + shifts), atol=1e-6)
        target = (mdp.q_values(policy) + np.maximum(scores, zero - shifts) / step).ravel()
        v = mdp.state_action_visitation(policy, trace.rho).reshape(15, 1)
        f = x @ np.linalg.solve(x.T @ (v * x), (v * x).T @ target)
        assert error == pytest.approx(v.ravel() @ (f - target) ** 2)
        scores, lifted = step * f.reshape(5, 3), lifted or (scores < zero - shifts).any()
    assert lifted == (zero > -np.inf)


@pytest.mark.parametrize("spec", [*BUILT_IN, ShiftedExp()])
def test_one_hot_ampo_equals_the_table(lake, spec):
    trace = exact.ampo(lake, spec, 2.0, 30, features=np.eye(64).reshape(16, 4, 64), ent_coef=0.01)
    np.testing.assert_allclose(trace.policies, exact.ampo(lake, spec, 2.0, 30, ent_coef=0.01).policies, atol=1e-6)
    assert trace.errors.max() < 1e-20


def test_a_zero_step_keeps_a_sparse_policy():
    mdp, features = exact.random_mdp(5, 3, seed=3), np.random.default_rng(3).normal(size=(5, 3, 4))
    trace = exact.ampo(mdp, "l2", lambda progress: float(progress > 0.5), 4, features=features)
    assert (trace.policies[2] == 0).any() and np.isfinite(trace.errors).all()
    np.testing.assert_array_equal(trace.policy, trace.policies[2])


def test_a_linear_mdp_has_no_bias():
    mdp, features = exact.random_linear_mdp(30, 4, 5, seed=4)
    trace = exact.npg(mdp, features, "geometric:1,1.3", 60)
    assert exact.bias_error(trace) < 1e-20
    assert trace.gaps[-1] < 1e-10
    assert exact.bias_error(exact.npg(mdp, features[..., :3], 1.0, 5)) > 1e-3


@pytest.mark.parametrize("spec", BUILT_IN)
@pytest.mark.parametrize(("seed", "error"), [(0, 0.0), (1, 0.0), (2, 1e-6)])
def test_theorem_4_3(spec, seed, error):
    mdp = exact.random_mdp(6, 3, gamma=0.7, seed=seed)
    constant = exact.ampo(mdp, spec, 0.5, 60, error=error, seed=seed)
    assert (constant.gaps[:-1].cumsum() / np.arange(1, 61) <= exact.average_gap_bound(constant)).all()
    growing = exact.ampo(mdp, spec, geometric(mdp), 100, error=error, seed=seed)
    bound = exact.last_gap_bound(growing)
    assert (growing.gaps <= bound + 1e-12).all()
    assert bound[-1] < growing.gaps[0]  # so the bound said something


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:0.5", "tsallis:1.5", "hyperbolic:1"])
@pytest.mark.parametrize("seed", range(2))
def test_theorem_4_3_with_the_measured_error(spec, seed):
    """A fourth action shares the first one's features, but pays a little less, so no fit is exact."""
    mdp, twin = exact.random_mdp(4, 3, gamma=0.5, seed=seed), [0, 1, 2, 0]
    mdp = exact.TabularMDP(mdp.transitions[:, twin], mdp.rewards[:, twin] * [1, 1, 1, 0.999], 0.5, mdp.start)
    features = np.eye(12).reshape(4, 3, 12)[:, twin]
    growing = exact.ampo(mdp, spec, geometric(mdp), 60, features=features)
    constant = exact.ampo(mdp, spec, 2.0, 150, features=features)
    for trace, gaps, bound in [
        (growing, growing.gaps, exact.last_gap_bound(growing)),
        (constant, constant.gaps[:-1].cumsum() / np.arange(1, 151), exact.average_gap_bound(constant)),
    ]:
        assert trace.errors.min() > 1e-10
        assert (gaps <= bound).all()
        assert bound[-1] < 0.5 * trace.gaps[0]


def test_the_measured_error_makes_the_floor():
    """One feature for two actions cannot tell them apart, so the gap stays, and only the floor covers it."""
    bandit = exact.TabularMDP(np.ones((1, 2, 1)), [[0.51, 0.49]], 0.5, [1.0])
    trace = exact.ampo(bandit, "l2", "geometric:1,2", 40, features=np.ones((1, 2, 1)))
    assert trace.errors == pytest.approx(0.01**2)
    assert trace.gaps == pytest.approx(0.02)
    assert exact.last_gap_bound(trace)[-1] == pytest.approx(2 * 3 * np.sqrt(2 * 0.01**2) / 0.5)


def test_only_a_persistent_error_leaves_a_gap():
    mdp = exact.random_mdp(20, 4, seed=0)
    fresh, persistent = (
        [exact.ampo(mdp, "entropy", 3.0, 200, error=1e-2, persistent_error=kind, seed=seed) for seed in range(3)]
        for kind in (False, True)
    )
    assert all(trace.errors == pytest.approx(1e-2) for trace in fresh + persistent)
    assert np.mean([trace.gaps[-1] for trace in persistent]) > 10 * np.mean([trace.gaps[-1] for trace in fresh])


@pytest.mark.parametrize(("distortion", "error"), [(0.0, 0.0), (0.0, 1e-10), (1e-5, 0.0)])
@pytest.mark.parametrize("seed", range(3))
def test_theorem_4_7_and_lemma_5_2(seed, distortion, error):
    """With no error, with ε_stat and with ε_bias, each small enough for the bounds to say something."""
    mdp, features = exact.random_linear_mdp(10, 3, 4, gamma=0.7, seed=seed)
    features = features + distortion * np.random.default_rng(seed).normal(size=features.shape)
    trace = exact.npg(mdp, features, geometric(mdp), 150, error=error, seed=seed)
    bound, allowed_fall, rises = exact.npg_gap_bound(trace), exact.improvement_bound(trace), np.diff(trace.values)
    assert (trace.gaps <= bound + 1e-12).all()
    assert (rises >= -allowed_fall - 1e-12).all()
    assert (allowed_fall > 1e-6) == (distortion + error > 0)
    # A run that stalled at a tenth of its first gap, or took its first step backwards, would break the bounds.
    assert bound[-1] < 0.1 * trace.gaps[0]
    assert allowed_fall < 0.1 * rises[0]


def test_constants_and_bounds_on_a_bandit_by_hand():
    bandit = exact.TabularMDP(np.ones((1, 2, 1)), [[1.0, 0.0]], 0.5, [1.0])
    trace = exact.ampo(bandit, "entropy", "geometric:1,2", 1, rho=[[0.25, 0.75]], error=0.01, seed=0)
    c = 1 / 0.375  # v_0 = ρ/2 + π⁰/2, and π* sits on its first entry
    assert (exact.mismatch(bandit), exact.initial_divergence(trace)) == pytest.approx((2, np.log(2)))
    assert (exact.concentrability(trace), exact.relative_condition(trace)) == pytest.approx((c, 2))
    floor, tau = 2 * 3 * np.sqrt(c * 0.01) / 0.5, 2 * np.sqrt(2 * 2 * 0.01 / 0.5)
    assert exact.average_gap_bound(trace) == pytest.approx([2 * np.log(2) + 4 + floor])
    assert exact.last_gap_bound(trace) == pytest.approx(np.array([2, 1]) * (1 + np.log(2)) + floor)
    assert exact.npg_gap_bound(trace) == pytest.approx(np.array([4, 2]) + 2 * tau / 0.5)
    assert exact.relative_condition(exact.npg(bandit, np.eye(2)[None], 1.0, 1, rho=[[0.25, 0.75]])) == pytest.approx(2)


def test_injected_error_has_the_size_asked_for():
    bandit = exact.TabularMDP(np.ones((1, 2, 1)), [[1.0, 0.0]], 0.5, [1.0])
    policy = exact.npg(bandit, [[[1.0], [-1.0]]], 1.0, 1, error=0.04, seed=0).policy[0]
    assert abs(np.log(policy[0] / policy[1]) / 2 - 0.5) == pytest.approx(0.2)  # the best w is 0.5


def test_failed_premises_are_named(lake):
    covered, costly = lake.with_start(UNIFORM), exact.TabularMDP(lake.transitions, lake.rewards - 1, 0.9, UNIFORM)
    one_pair = np.eye(64)[0].reshape(16, 4)
    for bound, trace, premise in [
        (exact.average_gap_bound, exact.ampo(lake, n_iterations=3), "ν is infinite"),
        (exact.average_gap_bound, exact.ampo(costly, n_iterations=3), "rewards"),
        (exact.average_gap_bound, exact.ampo(covered, step_size="lin_1", n_iterations=3), "at least 1 times"),
        (exact.average_gap_bound, exact.ampo(covered, n_iterations=3, ent_coef=0.1), "ent_coef"),
        (exact.last_gap_bound, exact.ampo(covered, n_iterations=3), "times the last"),
        (exact.npg_gap_bound, exact.npg(covered, None, "geometric:0.01,2", 3), "first step size"),
        (exact.improvement_bound, exact.npg(covered, n_iterations=3, rho=one_pair), "κ is infinite"),
    ]:
        with pytest.raises(exact.PremiseError, match=premise):
            bound(trace)


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:0.5", "tsallis:3", "hyperbolic:1", "npg"])
def test_a_step_that_doubles_2000_times_stays_finite(lake, spec):
    if spec == "npg":
        trace = exact.npg(lake, np.eye(64).reshape(16, 4, 64), "geometric:1,2", 2000)
    else:
        trace = exact.ampo(lake, spec, "geometric:1,2", 2000)
    assert np.isfinite(trace.policies).all()
    assert abs(trace.gaps[-1]) < 1e-9


def test_geometric_steps_converge_far_sooner(lake):
    assert exact.ampo(lake, "entropy", f"geometric:1,{1 / 0.9}", 70, mu=UNIFORM).gaps[-1] < 1e-9
    assert exact.ampo(lake, "entropy", 1.0, 3000, mu=UNIFORM).gaps[-1] > 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.ones((2, 2, 3))}, r"\(S, A, S\)"),
        ({"transitions": np.ones((2, 2, 2))}, "transitions must sum to 1"),
        ({"rewards": np.zeros(2)}, "rewards must have shape"),
        ({"rewards": np.full((2, 2), np.nan)}, "NaN"),
        ({"gamma": 1}, "gamma"),
        ({"start": [2, -1]}, "start has a negative"),
    ],
)
def test_bad_mdps(change, message):
    good = {"transitions": np.full((2, 2, 2), 0.5), "rewards": np.zeros((2, 2)), "gamma": 0.9, "start": [1, 0]}
    with pytest.raises(ValueError, match=message):
        exact.TabularMDP(**good | change)


@pytest.mark.parametrize("features", [np.ones((16, 4)), np.ones((16, 3, 2)), np.ones((16, 4, 0)), np.zeros((16, 4, 2))])
def test_bad_features(lake, features):
    with pytest.raises(ValueError, match="features"):
        exact.ampo(lake, features=features)


def test_limits_and_unknown_models():
    with pytest.raises(ValueError, match="the limit is"):
        exact.random_mdp(10**6, 4)
    with pytest.raises(ValueError, match="no known model"):
        exact.TabularMDP.from_env(gym.make("CartPole-v1"), 0.9)

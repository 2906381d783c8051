"""The figures of a run, and the intervals over seeds."""

import numpy as np
import pytest
from scipy import stats

from sb3_ampo.experiments.statistics import interval, measure


def result_of(ends, returns, steps, timesteps=1000):
    return {
        "episodes": {"steps": ends, "seconds": np.divide(ends, 10), "returns": returns},
        "settings": {"timesteps": timesteps},
        "steps": steps,
        "seconds": steps / 10,
        "greedy": [1],
        "sampled": [2],
    } | dict.fromkeys(("successes", "greedy_cut", "sampled_cut"))


def test_the_figures_of_a_run_worked_out_on_paper():
    """Episode n ends at step 10n and second n with return n. Those after the budget of 1,000 steps do not count."""
    n = np.arange(1, 111)
    result = result_of(10 * n, n, 1100)
    figures = measure(result, threshold=30)
    assert (figures["final_return"], figures["area_under_curve"]) == (90.5, 50.5)
    assert (figures["steps_to_threshold"], figures["seconds_to_threshold"]) == (400, 40)  # episodes 21 to 40 average 30.5
    never = measure(result, threshold=95)
    assert (never["reached_threshold"], never["steps_to_threshold"], never["seconds_to_threshold"]) == (False, 1000, 100)


@pytest.mark.parametrize(
    ("ends", "steps", "final", "area"),
    [
        ([], 1000, np.nan, np.nan),
        ([10, 20, 30], 1000, np.nan, np.nan),  # then stuck in one episode
        ([350, 700], 1000, 5, 5),  # episodes are long, and one is under way
        ([100, 200, 300], 300, 5, np.nan),  # stopped at its threshold
    ],
)
def test_a_figure_that_a_run_does_not_show_is_withheld(ends, steps, final, area):
    figures = measure(result_of(ends, [5] * len(ends), steps), None)
    np.testing.assert_equal([figures["final_return"], figures["area_under_curve"]], [final, area])


@pytest.mark.parametrize("n_seeds", [2, 3, 5, 10])
@pytest.mark.parametrize(
    ("scores", "least"),
    [(stats.norm(3, 2), 0.945), (stats.gamma(4), 0.935), (stats.lognorm(0.5), 0.93), (stats.expon(), 0.9)],
    ids=["normal", "gamma", "lognormal", "exponential"],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_cover_the_true_mean(n_seeds, scores, least, sign):
    values = sign * scores.rvs((n_seeds, 20_000), random_state=0)
    low, high = interval(values)
    assert least < np.mean((low <= sign * scores.mean()) & (sign * scores.mean() <= high)) < 0.97
    assert ((low < values.mean(0)) & (values.mean(0) < high)).all()


def test_symmetric_scores_get_students_interval():
    values = [1, 4, 5, 6, 9]
    assert interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


@pytest.mark.filterwarnings("error")
def test_seeds_that_agree_or_have_no_figure():
    np.testing.assert_equal(interval([[500, np.nan], [500, 3], [500, 3]]), [[500, np.nan], [500, np.nan]])
    assert np.isnan(interval([7.0])).all()

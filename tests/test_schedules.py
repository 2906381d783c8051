import pytest
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_ampo.descent import score_target, step_for_divergence
from sb3_ampo.mirror_maps import make_mirror_map
from sb3_ampo.schedules import MAX_STEP_SIZE, Constant, make_schedule
from tests.support.maps import BUILT_IN


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (2, 2.0),
        (" 3E-4", 3e-4),
        ("LIN_0.5", 0.125),
        ("Geometric: 2, 3", 54.0),
        ("geometric:2,3,10", 10.0),
        ("divergence:0.03", 0.03),
        ("divergence:lin_0.04", 0.01),
        (LinearSchedule(1.0, 0.2, 1.0), 0.4),
    ],
)
def test_values_at_a_quarter_left_and_update_three(spec, expected):
    assert make_schedule(spec)(0.25, 3) == pytest.approx(expected)


@pytest.mark.parametrize("spec", [0.1, "lin_0.5", "geometric:1,1.1,50", "divergence:lin_0.03"])
def test_built_in_schedules_print_as_their_own_spec(spec):
    assert make_schedule(str(make_schedule(spec))) == make_schedule(spec)


def test_no_overflow_and_no_negative_step():
    assert make_schedule("geometric:1,2")(1.0, 10**9) == MAX_STEP_SIZE
    assert make_schedule("lin_1")(-0.2) == make_schedule(lambda progress: progress)(-0.2) == 0


@pytest.mark.parametrize(
    "spec",
    [-1, "nan", float("inf"), True, "fast", "lin_-1", "geometric:1", "geometric:0,2", "divergence:", Constant(-1.0), [1]],
)
def test_bad_schedules(spec):
    with pytest.raises(ValueError, match="step_size"):
        make_schedule(spec)


def test_a_function_that_turns_negative_is_refused():
    with pytest.raises(ValueError, match="step_size schedule"):
        make_schedule(lambda progress: progress - 0.5)(0.1)


@pytest.mark.parametrize("spec", BUILT_IN)
def test_a_step_solved_from_a_small_divergence_moves_that_far(spec):
    mirror_map = make_mirror_map(spec)
    scores, q_values = th.randn(2, 50, 4, generator=th.Generator().manual_seed(0), dtype=th.float64)
    old, dual = mirror_map.project_with_dual(scores * 0.1 * mirror_map.score_unit(4))
    step = step_for_divergence(mirror_map, old, q_values, th.full((50,), 1 / 50), 1e-6)
    new = mirror_map.project(score_target(dual, q_values, step))
    assert mirror_map.divergence(new, old).mean().item() == pytest.approx(1e-6, rel=0.02)

import math

import pytest

from lhopt_env.benchmarks.measure import BUDGETS, Ladder, estimate


def ladder(*losses):
    return Ladder(BUDGETS, [1e-3] * 6, losses)


POWER_LAW = ladder(*(2 * budget**-0.3 for budget in BUDGETS))


@pytest.mark.parametrize("budget", [0.125, 0.2, 1, 1.5, 2, 3.9, 4])
def test_a_power_law_is_inverted_exactly(budget):
    assert POWER_LAW.speed_up(2 * budget**-0.3) == pytest.approx(budget)
    assert not POWER_LAW.is_off(2 * budget**-0.3)


@pytest.mark.parametrize(("loss", "expected"), [(100.0, 0.125), (None, 0.125), (1.0, 4), (-1.0, 4)])
def test_runs_off_the_ladder_are_clipped_and_marked(loss, expected):
    assert POWER_LAW.speed_up(loss) == expected
    assert POWER_LAW.is_off(loss)


def test_losses_below_zero_are_interpolated_linearly_and_have_no_ratio():
    falling = ladder(2, 1, 0, -1, -2, -3)
    assert falling.fault is None
    assert falling.speed_up(-1.5) == pytest.approx(math.sqrt(2))
    assert falling.loss_ratio(-1.5) is None


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        ((6, 5, 4, 3, 3.1, 2), "stops falling after 1x"),
        ((6, 5, 4, 3, 2, 1.9999), "stops falling after 2x"),
        ((0, 0, 0, 0, 0, 0), "stops falling after 0.125x"),
        ((6, 5, math.inf, 3, 2, 1), "diverged at 0.5x"),
    ],
)
def test_a_ladder_that_does_not_keep_falling_says_why(losses, reason):
    assert reason in ladder(*losses).fault


def test_the_loss_ratio_is_over_the_1x_rung():
    assert POWER_LAW.loss_ratio(3.0) == 1.5
    assert POWER_LAW.loss_ratio(None) == math.inf


@pytest.mark.parametrize("values", [[[1, 2, 4]], [[0.5, 2], [2, 2], [1, 16]]])
def test_the_interval_is_students_over_tasks_or_over_one_tasks_seeds(values):
    # The logs to base 2 are 0, 1 and 2, and t is 4.303 for two degrees of freedom.
    reach = 2 ** (4.303 / math.sqrt(3))
    found = estimate(values)
    assert (found.value, found.low, found.high) == pytest.approx((2, 2 / reach, 2 * reach), rel=1e-3)


def test_one_sample_has_no_interval():
    assert estimate([[3.0]]).low is None
    assert estimate([]) is None

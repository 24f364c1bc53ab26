import math

import pytest

from lhopt_env.benchmarks.measure import BUDGETS, BudgetSweep, estimate


def sweep(*losses):
    return BudgetSweep(BUDGETS[: len(losses)], [1e-3] * len(losses), losses)


POWER_LAW = sweep(*(2 * budget**-0.3 for budget in BUDGETS))


@pytest.mark.parametrize("budget", [0.125, 0.2, 1, 1.5, 2, 3.9, 4, 7, 8])
def test_a_power_law_is_inverted_exactly(budget):
    assert POWER_LAW.speed_up(2 * budget**-0.3) == pytest.approx(budget)
    assert not POWER_LAW.is_off(2 * budget**-0.3)


@pytest.mark.parametrize(("loss", "expected"), [(100.0, 0.125), (None, 0.125), (1.0, 8), (-1.0, 8)])
def test_runs_off_the_sweep_are_clipped_and_marked(loss, expected):
    assert POWER_LAW.speed_up(loss) == expected
    assert POWER_LAW.is_off(loss)


def test_losses_below_zero_are_interpolated_linearly_and_have_no_ratio():
    falling = sweep(2, 1, 0, -1, -2, -3)
    assert falling.fault is None
    assert falling.speed_up(-1.5) == pytest.approx(math.sqrt(2))
    assert falling.loss_ratio(-1.5) is None


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        ((6, 5, 4, 3, 3.1, 2), "stops falling after 1x"),
        ((6, 5, 4, 3, 2.9999, 2), "stops falling after 1x"),
        ((0, 0, 0, 0, 0, 0), "stops falling after 0.125x"),
        ((6, 5, math.inf, 3, 2, 1), "diverged at 0.5x"),
    ],
)
def test_a_sweep_that_does_not_keep_falling_says_why(losses, reason):
    assert reason in sweep(*losses).fault


@pytest.mark.parametrize("tail", [(1.9999, 1), (2.5, 1), (math.inf, 1)])
def test_a_sweep_that_falls_to_2x_is_cut_at_its_last_falling_budget(tail):
    cut = sweep(6, 5, 4.5, 4, 2, *tail)
    assert cut.fault is None
    assert cut.speed_up(math.sqrt(8)) == pytest.approx(math.sqrt(2))
    assert (cut.speed_up(1.5), cut.is_off(1.5), cut.is_off(2.1)) == (2, True, False)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((6, 5, 4, 3, 3.1, 2, 1), True),
        ((6, 5, 4, 3, 2.9, 3, 3.3), True),
        ((2, 5, 4, 3, 2.9, 2.8, 2.7), True),
        ((6, 5, 4, 3, 2, 2.1, 2.2), False),
        ((6, 6, 6, 3, 2, 1, math.inf), False),
    ],
)
def test_a_task_overfits_if_a_longer_run_ends_no_lower_than_1x(losses, expected):
    assert sweep(*losses).overfits is expected


@pytest.mark.parametrize(("power", "expected"), [(1, True), (0.5, False)])
def test_a_task_overfits_if_its_best_rate_falls_as_fast_as_the_budget_grows(power, expected):
    assert BudgetSweep(BUDGETS, [1e-3 / budget**power for budget in BUDGETS], POWER_LAW.losses).overfits is expected


def test_the_loss_ratio_is_over_the_1x_budget():
    assert POWER_LAW.loss_ratio(3.0) == 1.5
    assert POWER_LAW.loss_ratio(None) == math.inf


@pytest.mark.parametrize(
    ("losses", "reference", "expected"),
    [
        ((16, 8, 4, 2, 1, math.inf), 3, (24, 12, 6, 3, 1.5, math.inf)),
        ((2, 1, 0, -1, -2), -1.5, (1.5, 0.5, -0.5, -1.5, -2.5)),
        ((5, 4, 3, 2, 1), -1, (2, 1, 0, -1, -2)),
        ((5, 4, 3, math.inf, 1), 2, (5, 4, 3, 2, 1)),
    ],
)
def test_a_sweep_keeps_its_shape_at_another_level(losses, reference, expected):
    assert sweep(*losses).through(reference).losses == expected


def test_a_sweep_at_its_own_level_is_the_same_to_the_bit():
    assert POWER_LAW.through(2.0) == POWER_LAW


@pytest.mark.parametrize("at_one", [2, -2, math.inf])
def test_the_excess_never_falls_as_the_loss_rises(at_one):
    costs = [sweep(5, 4, 3, at_one).excess(loss) for loss in (-3, 0, 0.01, 2, 5, math.inf)]
    assert costs == sorted(costs)
    assert len(set(costs)) >= 5


@pytest.mark.parametrize("values", [[[1, 2, 4]], [[0.5, 2], [2, 2], [1, 16]]])
def test_the_interval_is_students_over_tasks_or_over_one_tasks_seeds(values):
    # The logs to base 2 are 0, 1 and 2, and t is 4.303 for two degrees of freedom.
    reach = 2 ** (4.303 / math.sqrt(3))
    found = estimate(values)
    assert (found.value, found.low, found.high) == pytest.approx((2, 2 / reach, 2 * reach), rel=1e-3)


def test_one_sample_has_no_interval():
    assert estimate([[3.0]]).low is None
    assert estimate([]) is None

import asyncio
import math

import pytest

from lhopt_env.benchmarks.runs import Outcome
from lhopt_env.benchmarks.tuning import mean_loss, widen


def grid(function, start, **limits):
    async def cost(index):
        return function(index)

    best, costs = asyncio.run(widen(cost, start, **limits))
    return best, list(costs)


@pytest.mark.parametrize(("best", "tried"), [(0, [-1, 0, 1]), (3, [-1, 0, 1, 2, 3, 4]), (-2, [-3, -2, -1, 0, 1])])
def test_the_grid_widens_until_the_best_lies_inside_and_no_further(best, tried):
    assert grid(lambda index: (index - best) ** 2, 0) == (best, tried)


def test_it_moves_down_out_of_divergence():
    assert grid(lambda index: math.inf if index > -4 else (index + 6) ** 2, 0)[0] == -6


def test_it_ends_on_a_flat_cost_at_its_limits_and_when_everything_diverges():
    assert grid(lambda index: 1.0, 2, lowest=-1, highest=4) == (2, [-1, 0, 1, 2, 3, 4])
    assert grid(lambda index: -index, 1, lowest=0, highest=3) == (3, [0, 1, 2, 3])
    assert grid(lambda index: math.inf, 0, lowest=-3) == (-3, [-3, -2, -1, 0, 1])


@pytest.mark.parametrize("rounding", [0, 1e-7])
@pytest.mark.parametrize("best", [-7, 6])
def test_it_crosses_a_flat_stretch_to_the_valley_beyond(best, rounding):
    found, tried = grid(lambda index: min(1 + abs(index - best), 3) * (1 + rounding * (index % 2)), 0)
    assert found == best
    assert max(map(abs, tried)) == abs(best) + 1


def test_a_second_cost_breaks_the_ties_of_the_first():
    assert grid(lambda index: (max(abs(index), 3), abs(index - 5)), 0) == (3, [-1, 0, 1, 2, 3, 4])
    assert grid(lambda index: (1, math.inf if index > -3 else abs(index + 4)), 0)[0] == -4


def test_one_diverged_seed_rules_a_setting_out():
    assert mean_loss([Outcome(0.1), Outcome(None)]) == math.inf
    assert mean_loss([Outcome(1.0), Outcome(2.0)]) == 1.5

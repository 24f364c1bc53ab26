"""Survives corrupt batches and changes of scale, and leaves every size of gradient that recurs as it is.

Clipping would do the first, but it takes the weight from rare, large gradients, and so moves the optimum.
"""

from typing import Any

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.elementwise import ARRAYS, FLOATS, Elementwise

# The typical norm is the median of this many. A longer memory takes longer bursts for outliers, and follows later.
RECENT = 9
# An outlier is this many times the earlier peak. The rules recover from a smaller spike within tens of steps.
OUTLIER = 10
# A gradient this many times the highest typical norm of the run is corrupt however often it comes.
CORRUPT = 1000
# That highest norm grows by this factor a step at most, so that a short burst of corrupt batches does not set it.
GROWTH = 2
# The weight of each update in the mean square. It is Adam's usual one, under which an update is bounded as Adam's is.
SQUARE_MIX = 0.01
# The square of a larger gradient would overflow float32 once it is whitened, and the rule would never recover.
LARGEST_NORM = 1e15


class OutlierState(State):
    count: np.ndarray = entry()
    recent: np.ndarray = entry(RECENT)
    """The latest norms, oldest first."""
    peak: np.ndarray = entry()
    """The largest norm before those. It fades with the square of the run's length, so no gap is too long for ever."""
    highest: np.ndarray = entry()
    unit: np.ndarray = entry()
    mean_square: np.ndarray = entry()
    """Of the norm that the rule sees."""


class Outliers:
    """With `rescales`, for rules that ignore the gradient's scale, they get it in a unit that follows that scale.

    Their moments would otherwise remember a larger scale for thousands of steps.
    """

    def __init__(self, members: int, rescales: bool) -> None:
        self._rescales, self.state = rescales, OutlierState(members)

    @property
    def unit(self) -> np.ndarray:
        """`[members]`: the size of what the rule takes for a gradient of norm 1."""
        return self.state.unit + (self.state.unit == 0)

    def admit(self, norms: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Takes the positive `[members]` norms of `rows`. Returns them, with the typical norm for an outlier's."""
        state = self.state
        numbers = (state.count, state.peak, state.highest, state.unit, state.mean_square)
        leaving, admitted, chosen = state.recent[:, 0].copy(), norms.copy(), slice(None) if rows.all() else rows
        state.recent[chosen, :-1], state.recent[chosen, -1] = state.recent[chosen, 1:], norms[chosen]
        ordered = np.sort(state.recent)
        # The lower median, so that the second gradient already overrules a huge first one.
        middle = -1 - np.minimum(state.count + 1, RECENT).astype(int) // 2
        given = (norms, leaving, ordered[np.arange(len(rows)), middle], ordered[:, -2], *numbers)
        for array, values in zip((admitted, *numbers), self._next(ARRAYS, *(x[chosen] for x in given)), strict=True):
            array[chosen] = values
        return admitted

    def admit_one(self, norm: float) -> float:
        """`admit` for a single member."""
        state = self.state
        numbers = (state.count, state.peak, state.highest, state.unit, state.mean_square)
        leaving, *recent = state.recent[0].tolist()
        recent.append(norm)
        state.recent[0], ordered, before = recent, sorted(recent), [array.item() for array in numbers]
        typical = ordered[-1 - min(int(before[0]) + 1, RECENT) // 2]
        norm, *after = self._next(FLOATS, norm, leaving, typical, ordered[-2], *before)
        for array, value in zip(numbers, after, strict=True):
            array[0] = value
        return norm

    def _next(
        self, on: Elementwise, norm: Any, leaving: Any, typical: Any, high: Any, *numbers: Any
    ) -> tuple[Any, ...]:
        """The admitted norm and the state's new `numbers`. `high` is the second highest of the recent norms."""
        count, peak, highest, unit, mean_square = numbers
        count = count + 1
        highest = on.maximum(
            highest, on.where(highest > 0, on.minimum(typical, GROWTH * highest), typical * (count > 1))
        )
        peak = on.maximum(peak * (1 - 1 / count) ** 2, leaving * (leaving < CORRUPT * highest))
        norm = on.where(norm > OUTLIER * on.maximum(peak, typical), typical, norm)
        if self._rescales:
            # The unit only falls, so a steady run soon has a constant one. It starts anew once outliers are typical.
            unit = on.maximum(on.where(typical > OUTLIER * peak, typical, on.minimum(unit, high)), norm / LARGEST_NORM)
            seen = norm / unit
        else:
            seen = norm = on.minimum(norm, LARGEST_NORM)
        mean_square = mean_square + on.maximum(1 / count, SQUARE_MIX) * (seen * seen - mean_square)
        return norm, count, peak, highest, unit, mean_square

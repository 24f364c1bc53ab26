"""Survives corrupt batches and changes of scale, and leaves every size of gradient that recurs as it is.

Clipping would do the first, but it takes the weight from rare, large gradients, and so moves the optimum.
"""

import numpy as np

from lhopt_env.observers.state import State, entry

# The typical norm is the median of this many. A longer memory takes longer bursts for outliers, and follows later.
RECENT = 9
# An outlier is this many times the earlier peak. The rules recover from a smaller spike within tens of steps.
OUTLIER = 10
# A gradient this many times the highest typical norm of the run is corrupt however often it comes.
CORRUPT = 1000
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

    @property
    def rms_norm(self) -> np.ndarray:
        """`[members]`: the running RMS of the norm, as the rule sees it."""
        return np.sqrt(self.state.mean_square) + (self.state.count == 0)

    def admit(self, norms: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Takes the positive `[members]` norms of `rows`. Returns them, with the typical norm for an outlier's."""
        state, admitted = self.state, norms.copy()
        own = slice(None) if np.count_nonzero(rows) == len(rows) else rows
        norms, count, leaving = norms[own], state.count[own] + 1, state.recent[own, 0]
        recent = np.concatenate([state.recent[own, 1:], norms[:, None]], axis=1)
        # The lower median, so that the second gradient already overrules a huge first one.
        middle = -1 - np.minimum(count, RECENT).astype(int) // 2
        ordered = np.sort(recent)
        typical = ordered[np.arange(len(recent)), middle]
        highest = np.maximum(state.highest[own], typical * (count > 1))
        peak = np.maximum(state.peak[own] * (1 - 1 / count) ** 2, leaving * (leaving < CORRUPT * highest))
        norms = np.where(norms > OUTLIER * np.maximum(peak, typical), typical, norms)
        if self._rescales:
            # The unit only falls, so a steady run soon has a constant one. It starts anew once outliers are typical.
            unit = np.where(typical > OUTLIER * peak, typical, np.minimum(state.unit[own], ordered[:, -2]))
            state.unit[own] = unit = np.maximum(unit, norms / LARGEST_NORM)
            seen = norms / unit
        else:
            seen = norms = np.minimum(norms, LARGEST_NORM)
        state.mean_square[own] += np.maximum(1 / count, SQUARE_MIX) * (seen * seen - state.mean_square[own])
        state.count[own], state.recent[own], state.peak[own], state.highest[own] = count, recent, peak, highest
        admitted[own] = norms
        return admitted

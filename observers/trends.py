"""What every step gives for free, followed from window to window: the losses, the gradient norm and clipping."""

from typing import NamedTuple

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio

# Steps whose numbers may wait to be added up.
MOST_NOTED = 256
SERIES = ("loss", "validation", "log_norm")
LOSS, VALIDATION, NORM = range(len(SERIES))


def relative_change(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """2 (new - old) / (|new| + |old|): near the change in the log, but bounded and defined for any sign."""
    return ratio(2 * (new - old), np.abs(new) + np.abs(old))


class TrendState(State):
    """Of the mean of each series in each window. A window without any value keeps the last one's."""

    count: np.ndarray = entry(len(SERIES))
    total: np.ndarray = entry(len(SERIES))
    squares: np.ndarray = entry(len(SERIES))
    windows: np.ndarray = entry(len(SERIES))
    """Earlier windows that had a value. The rest are of their means."""
    first: np.ndarray = entry(len(SERIES))
    last: np.ndarray = entry(len(SERIES))
    rise: np.ndarray = entry(len(SERIES))
    """How far the highest has been above the first."""


class Mean(NamedTuple):
    """`[members]` each."""

    mean: np.ndarray
    seen: np.ndarray
    """Whether there has been any value."""


class Trends:
    """A step only notes its numbers. They are added up when they are read."""

    def __init__(self, members: int) -> None:
        self._state, self._none = TrendState(members), np.full(members, np.nan)
        self._noted: list[tuple[np.ndarray, ...]] = []

    def add_step(self, valid: np.ndarray, norms: np.ndarray, losses: np.ndarray | None) -> None:
        """`norms` is zero where a step is not valid. The arrays are not copied."""
        self._noted.append((valid, self._none if losses is None else losses, self._none, norms))
        if len(self._noted) >= MOST_NOTED:
            self._add_up()

    def add_validation(self, losses: np.ndarray, rows: np.ndarray) -> None:
        self._noted.append((rows.copy(), self._none, losses.copy(), self._none))

    def _add_up(self) -> None:
        """In turn, so that the sums do not depend on when a run was saved."""
        state, noted, self._noted = self._state, np.array(self._noted).swapaxes(1, 2), []
        values, norms = noted[..., 1:], noted[..., 1 + NORM]
        np.log(np.where(norms > 0, norms, np.nan), out=norms)
        counted = np.isfinite(values) & (noted[..., :1] > 0)
        values = np.where(counted, values, 0)
        for kept, added in ((state.count, counted), (state.total, values), (state.squares, values * values)):
            kept[:] = np.concatenate([kept[None], added]).cumsum(0)[-1]

    @property
    def state(self) -> TrendState:
        if self._noted:
            self._add_up()
        return self._state

    def pool_loss(self, ranks: Ranks) -> None:
        """Makes this window's mean that over the ranks."""
        sums = [array[:, LOSS] for array in (self.state.count, self.state.total, self.state.squares)]
        for array, pooled in zip(sums, ranks.sum(np.array(sums)), strict=True):
            array[:] = pooled / ranks.size

    def _means(self) -> np.ndarray:
        state = self.state
        return np.divide(state.total, state.count, out=state.last.copy(), where=state.count > 0)

    @property
    def loss(self) -> Mean:
        return Mean(self._means()[:, LOSS], (self.state.count + self.state.windows)[:, LOSS] > 0)

    def next_window(self, rows: np.ndarray) -> None:
        state, mean, chosen = self.state, self._means(), rows[:, None]
        np.copyto(state.first, mean, where=chosen & (state.windows == 0))
        np.copyto(state.last, mean, where=chosen)
        np.maximum(state.rise, mean - state.first, out=state.rise, where=chosen)
        state.windows += chosen & (state.count > 0)
        state.count[rows] = state.total[rows] = state.squares[rows] = 0

    def readings(self) -> dict[str, np.ndarray]:
        state, mean = self.state, self._means()
        first, last = np.where(state.windows > 0, (state.first, state.last), mean)
        trend, fall, gap = relative_change(np.array([mean, first, mean]), np.array([last, mean, mean[:, [LOSS] * 3]]))
        seen, norm = state.count + state.windows > 0, mean[:, NORM]
        return {
            "loss-trend": trend[:, LOSS],
            "loss-fall": fall[:, LOSS],
            "validation-trend": trend[:, VALIDATION],
            "validation-fall": fall[:, VALIDATION],
            "validation-gap": gap[:, VALIDATION] * (seen[:, VALIDATION] & seen[:, LOSS]),
            "gradient-trend": norm - last[:, NORM],
            "gradient-fall": first[:, NORM] - norm,
            "gradient-drop": np.maximum(first + state.rise - mean, 0)[:, NORM],
            "gradient-spread": np.sqrt(np.maximum(ratio(state.squares, state.count) - mean**2, 0))[:, NORM],
        }

"""What every step gives for free, followed from window to window: the losses, the gradient norm and clipping."""

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio


def relative_change(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """2 (new - old) / (|new| + |old|): near the change in the log, but bounded and defined for any sign."""
    return ratio(2 * (new - old), np.abs(new) + np.abs(old))


class SeriesState(State):
    count: np.ndarray = entry()
    total: np.ndarray = entry()
    squares: np.ndarray = entry()
    windows: np.ndarray = entry()
    """Earlier windows that had a value. The rest are of their means."""
    first: np.ndarray = entry()
    last: np.ndarray = entry()
    rise: np.ndarray = entry()
    """How far the highest has been above the first."""


class Series:
    """The mean of a value in each window. A window without any keeps the last one's."""

    def __init__(self, members: int) -> None:
        self.state = SeriesState(members)

    def add(self, values: np.ndarray, counted: np.ndarray) -> None:
        """`values` is zero where it is not `counted`."""
        state = self.state
        state.count += counted
        state.total += values
        state.squares += values * values

    def pool(self, ranks: Ranks) -> None:
        """Makes this window's mean that over the ranks."""
        state = self.state
        state.count, state.total, state.squares = ranks.sum(np.array([state.count, state.total, state.squares]))
        for array in (state.count, state.total, state.squares):
            array /= ranks.size

    @property
    def seen(self) -> np.ndarray:
        return self.state.count + self.state.windows > 0

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.state.count > 0, ratio(self.state.total, self.state.count), self.state.last)

    @property
    def first(self) -> np.ndarray:
        return np.where(self.state.windows > 0, self.state.first, self.mean)

    @property
    def last(self) -> np.ndarray:
        return np.where(self.state.windows > 0, self.state.last, self.mean)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(ratio(self.state.squares, self.state.count) - self.mean**2, 0))

    def next_window(self, rows: np.ndarray) -> None:
        state, mean, first = self.state, self.mean, self.first
        state.first[rows], state.last[rows] = first[rows], mean[rows]
        state.rise[rows] = np.maximum(state.rise, mean - first)[rows]
        state.windows += rows & (state.count > 0)
        state.count[rows] = state.total[rows] = state.squares[rows] = 0


class Trends:
    def __init__(self, members: int) -> None:
        self.loss, self.validation, self.log_norm = (Series(members) for _ in range(3))

    @property
    def series(self) -> dict[str, Series]:
        return {"loss": self.loss, "validation": self.validation, "log_norm": self.log_norm}

    def add_step(self, valid: np.ndarray, norms: np.ndarray, losses: np.ndarray | None) -> None:
        """`norms` is zero where a step is not valid."""
        zero = norms == 0
        self.log_norm.add(np.log(norms + zero), ~zero)
        if losses is not None:
            counted = valid & np.isfinite(losses)
            self.loss.add(np.where(counted, losses, 0), counted)

    def add_validation(self, losses: np.ndarray, rows: np.ndarray) -> None:
        counted = rows & np.isfinite(losses)
        self.validation.add(np.where(counted, losses, 0), counted)

    def next_window(self, rows: np.ndarray) -> None:
        for series in self.series.values():
            series.next_window(rows)

    def readings(self) -> dict[str, np.ndarray]:
        loss, validation, norm = self.loss.mean, self.validation.mean, self.log_norm.mean
        return {
            "loss-trend": relative_change(loss, self.loss.last),
            "loss-fall": relative_change(self.loss.first, loss),
            "validation-trend": relative_change(validation, self.validation.last),
            "validation-fall": relative_change(self.validation.first, validation),
            "validation-gap": relative_change(validation, loss) * (self.validation.seen & self.loss.seen),
            "gradient-trend": norm - self.log_norm.last,
            "gradient-fall": self.log_norm.first - norm,
            "gradient-drop": np.maximum(self.log_norm.first + self.log_norm.state.rise - norm, 0),
            "gradient-spread": self.log_norm.deviation,
        }

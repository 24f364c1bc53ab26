"""What every step gives for free, followed from window to window: the losses, the gradient norm and clipping."""

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio

# Steps whose numbers may wait to be added up.
MOST_NOTED = 256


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
        """Both are `[steps, members]`. They are added in turn, so the sums do not depend on when a run was saved."""
        state, values = self.state, np.where(counted, values, 0)
        state.count += counted.sum(0)
        state.total = np.vstack([state.total, values]).cumsum(0)[-1]
        state.squares = np.vstack([state.squares, values * values]).cumsum(0)[-1]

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
        state = self.state
        return np.divide(state.total, state.count, out=state.last.copy(), where=state.count > 0)

    def means(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the first window, of the last one and of this one."""
        state, mean, earlier = self.state, self.mean, self.state.windows > 0
        return np.where(earlier, state.first, mean), np.where(earlier, state.last, mean), mean

    def next_window(self, rows: np.ndarray) -> None:
        state, (first, _, mean) = self.state, self.means()
        for kept, value in ((state.first, first), (state.last, mean)):
            np.copyto(kept, value, where=rows)
        np.maximum(state.rise, mean - first, out=state.rise, where=rows)
        state.windows += rows & (state.count > 0)
        state.count[rows] = state.total[rows] = state.squares[rows] = 0


class Trends:
    """A step only notes its numbers. They are added up when they are read."""

    def __init__(self, members: int) -> None:
        self._loss, self.validation, self._log_norm = (Series(members) for _ in range(3))
        self._steps: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._no_losses = np.full(members, np.nan)

    def add_step(self, valid: np.ndarray, norms: np.ndarray, losses: np.ndarray | None) -> None:
        """`norms` is zero where a step is not valid. The arrays are not copied."""
        self._steps.append((valid, norms, self._no_losses if losses is None else losses))
        if len(self._steps) >= MOST_NOTED:
            self._add_up()

    def _add_up(self) -> None:
        if self._steps:
            (valid, norms, losses), self._steps = np.array(self._steps).swapaxes(0, 1), []
            self._log_norm.add(np.log(norms + (norms == 0)), norms != 0)
            self._loss.add(losses, (valid > 0) & np.isfinite(losses))

    @property
    def series(self) -> dict[str, Series]:
        self._add_up()
        return {"loss": self._loss, "validation": self.validation, "log_norm": self._log_norm}

    @property
    def loss(self) -> Series:
        return self.series["loss"]

    def add_validation(self, losses: np.ndarray, rows: np.ndarray) -> None:
        self.validation.add(losses[None], (rows & np.isfinite(losses))[None])

    def next_window(self, rows: np.ndarray) -> None:
        for series in self.series.values():
            series.next_window(rows)

    def readings(self) -> dict[str, np.ndarray]:
        first_loss, last_loss, loss = self.loss.means()
        first_validation, last_validation, validation = self.validation.means()
        first_norm, last_norm, norm = self._log_norm.means()
        pairs = {
            "loss-trend": (loss, last_loss),
            "loss-fall": (first_loss, loss),
            "validation-trend": (validation, last_validation),
            "validation-fall": (first_validation, validation),
            "validation-gap": (validation, loss),
        }
        changes = dict(zip(pairs, relative_change(*np.array([*pairs.values()]).swapaxes(0, 1)), strict=True))
        changes["validation-gap"] *= self.validation.seen & self.loss.seen
        norms = self._log_norm.state
        return changes | {
            "gradient-trend": norm - last_norm,
            "gradient-fall": first_norm - norm,
            "gradient-drop": np.maximum(first_norm + norms.rise - norm, 0),
            "gradient-spread": np.sqrt(np.maximum(ratio(norms.squares, norms.count) - norm**2, 0)),
        }

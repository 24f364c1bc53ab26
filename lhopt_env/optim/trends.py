"""What every step gives for free, followed from window to window: the loss, the gradient norm, clips and skips."""

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.ledger import Ledger

_STEPS, _VALID, _LOSSES, _LOSS, _NORMS, _LOG_NORM, _LOG_NORM_SQUARED, _UPDATES, _CLIPPED = range(9)


def relative_change(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """2 (new - old) / (|new| + |old|): near the change in the log, but bounded and defined for any sign."""
    return ratio(2 * (new - old), np.abs(new) + np.abs(old))


class Trends:
    def __init__(self, members: int) -> None:
        # `first` and `last` hold a mean loss and a mean log norm: of the first window with data, and of the last one.
        # `rise` is how far a window's mean log norm has been above the first's.
        self.book = Ledger(members, window=(9,), first=(2,), last=(2,), seen=(2,), rise=())

    def add_step(self, active: np.ndarray, valid: np.ndarray, norms: np.ndarray, losses: np.ndarray | None) -> None:
        """`norms` is zero where a step is not valid."""
        window = self.book.window
        nonzero = norms > 0
        log_norms = np.log(np.where(nonzero, norms, 1))
        window[:, _STEPS] += active
        window[:, _VALID] += valid
        window[:, _NORMS] += nonzero
        window[:, _LOG_NORM] += log_norms
        window[:, _LOG_NORM_SQUARED] += log_norms * log_norms
        if losses is not None:
            counted = valid & np.isfinite(losses)
            window[:, _LOSSES] += counted
            window[:, _LOSS] += np.where(counted, losses, 0)

    def pardon(self, rows: np.ndarray) -> None:
        """Takes the last step out of the share of skipped ones."""
        self.book.window[:, _VALID] += rows

    def pool_losses(self, ranks: Ranks) -> None:
        """Makes this window's loss the mean over the ranks."""
        self.book.window[:, [_LOSSES, _LOSS]] = ranks.sum(self.book.window[:, [_LOSSES, _LOSS]]) / ranks.size

    def add_update(self, due: np.ndarray, clipped: np.ndarray) -> None:
        self.book.window[:, _UPDATES] += due
        self.book.window[:, _CLIPPED] += clipped

    @property
    def steps(self) -> np.ndarray:
        """`[members]`: steps so far in this window."""
        return self.book.window[:, _STEPS]

    def _means(self) -> tuple[np.ndarray, np.ndarray]:
        """`[members, 2]` twice: this window's means, or the last one's where it has no data; and where it has."""
        window = self.book.window
        counts = window[:, [_LOSSES, _NORMS]]
        return np.where(counts > 0, ratio(window[:, [_LOSS, _LOG_NORM]], counts), self.book.last), counts > 0

    def loss(self) -> tuple[np.ndarray, np.ndarray]:
        """`[members]` twice: the latest window's mean loss, and whether there has been any."""
        means, present = self._means()
        return means[:, 0], present[:, 0] | (self.book.seen[:, 0] > 0)

    def next_window(self, rows: np.ndarray) -> None:
        book = self.book
        means, present = self._means()
        book.first[rows] = np.where(book.seen > 0, book.first, means)[rows]
        book.last[rows] = means[rows]
        book.rise[rows] = np.maximum(book.rise, means[:, 1] - book.first[:, 1])[rows]
        book.seen[rows] += present[rows]
        book.window[rows] = 0

    def trackers(self) -> dict[str, np.ndarray]:
        book, window = self.book, self.book.window
        means, _ = self._means()
        first, last = (np.where(book.seen > 0, earlier, means) for earlier in (book.first, book.last))
        variance = ratio(window[:, _LOG_NORM_SQUARED], window[:, _NORMS]) - means[:, 1] ** 2
        return {
            "loss-trend": relative_change(means[:, 0], last[:, 0]),
            "loss-fall": relative_change(first[:, 0], means[:, 0]),
            "gradient-trend": means[:, 1] - last[:, 1],
            "gradient-fall": first[:, 1] - means[:, 1],
            "gradient-drop": np.maximum(first[:, 1] + book.rise - means[:, 1], 0),
            "gradient-spread": np.sqrt(np.maximum(variance, 0)),
            "clipped-share": ratio(window[:, _CLIPPED], window[:, _UPDATES]),
            "skipped-share": ratio(window[:, _STEPS] - window[:, _VALID], window[:, _STEPS]),
        }

"""How often a run meets the same examples again. A run that does can overfit, which no training statistic shows."""

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.ledger import Ledger, some

MARKS = 64
MARKING_STEPS = 8
# After this many passes their length is known well enough, and watching ends.
ENOUGH_PASSES = 12
# Examples that come back at nearly every step are a fixed problem, such as a test that one batch can be fitted.
EVERY_STEP = 0.9


class Repeats:
    """Marks some examples of the first steps, and counts the later steps in which each appears."""

    def __init__(self, members: int) -> None:
        # A mark is a fingerprint plus 1, so that 0 is none. `rate` is passes over the data per step.
        self.book = Ledger(members, marks=(MARKS,), visits=(MARKS,), watched=(), batch=(), rate=())

    @property
    def watching(self) -> np.ndarray:
        return self.book.rate * self.book.watched < ENOUGH_PASSES

    def see(self, rows: np.ndarray, examples: np.ndarray, ranks: Ranks | None = None) -> None:
        """Takes the fingerprints of a step that `rows` share. All `ranks` must call."""
        book, members = self.book, np.flatnonzero(rows & self.watching)
        if not len(members):
            return
        marks, examples = book.marks[members], np.sort(examples + 1.0)
        found = np.searchsorted(examples, marks, "right") > np.searchsorted(examples, marks)
        if ranks is not None:
            found = ranks.sum(found) > 0
        if len(marking := members[book.watched[members] < MARKING_STEPS]):
            self._mark(marking, np.unique(examples if ranks is None else np.concatenate(ranks.gather(examples))))
        book.watched[members] += 1
        book.visits[members] += found
        if some(book.visits):
            # The middle half ignores the few examples that are common in any data, such as a blank line.
            taken, place = np.count_nonzero(book.marks, axis=1)[:, None], np.arange(MARKS)[::-1]
            middle = (place >= taken // 4) & (place < taken - taken // 4)
            book.rate = ratio((np.sort(book.visits) * middle).sum(1), middle.sum(1) * book.watched)

    def _mark(self, members: np.ndarray, examples: np.ndarray) -> None:
        book = self.book
        book.batch[members] += len(examples) / MARKING_STEPS
        for member in members[book.marks[members, -1] == 0]:
            taken = np.count_nonzero(book.marks[member])
            new = np.setdiff1d(examples, book.marks[member])[: MARKS - taken]
            book.marks[member, taken : taken + len(new)] = new

    def trackers(self, steps: np.ndarray, progress: np.ndarray, weights: int) -> dict[str, np.ndarray]:
        book = self.book
        rate = book.rate * (book.rate * book.watched < EVERY_STEP * (book.watched - 1))
        return {
            "log-passes": np.log1p(rate * steps),
            "log-planned-passes": np.log1p(ratio(rate * steps, progress)),
            "log-weights-per-example": np.log1p(ratio(weights * rate, book.batch)),
        }

"""The validation losses of a run, and whether they have risen by more than their noise."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# The noise is estimated from up to this many losses since the best.
MOST = 30


class Doubt(NamedTuple):
    """A higher loss is put down to noise if so many losses since the best lie within so many deviations of it."""

    losses: int
    deviations: float


# The lowest of many noisy losses lies two or three deviations under their level. But on a fixed validation set the
# weights' own wobble looks the same, and there the best is real. So doubt needs less evidence if nothing can overfit.
USUAL, ON_FRESH_DATA, NONE = Doubt(12, 3), Doubt(5, 4), Doubt(MOST + 1, 0)
# The median of |a - 2b + c|, for independent normal values of deviation 1.
_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)


def noise(losses: np.ndarray) -> float:
    """The deviation about a smooth curve, from the median of the second differences. It is 0 for fewer than four."""
    return float(np.median(np.abs(np.diff(losses, 2)))) / _SECOND_DIFFERENCE if len(losses) > 3 else 0.0


@dataclass
class Losses:
    """One that is not finite counts as infinite."""

    best: float = math.inf
    best_step: int = 0
    best_is_average: bool = False
    since_best: list[float] = field(default_factory=list)
    latest: float | None = None
    latest_step: int = 0
    interval: int = 0
    ended: bool = False
    """Whether the end of this stage has been dealt with."""
    abandoned: list[float] = field(default_factory=list)
    """What `since_best` was when the model went back to the best weights."""

    def add(self, loss: float, step: int, of_average: bool) -> bool:
        """Returns whether it is the best."""
        self.latest, self.latest_step, self.interval = loss, step, step - self.latest_step
        if improved := loss < self.best:
            self.best, self.best_step, self.best_is_average, self.abandoned = loss, step, of_average, []
        self.since_best = [] if improved else [*self.since_best[1 - MOST :], loss]
        return improved

    def forget_best(self) -> None:
        self.best, self.since_best, self.abandoned = math.inf, [], []

    def has_risen(self, doubt: Doubt, times: int = 1) -> bool:
        """Whether so many of the latest losses are above the best, by more than measuring on a batch would explain."""
        if len(self.since_best) < times or (latest := min(self.since_best[-times:]) - self.best) <= 0:
            return False
        finite = [loss for loss in self.since_best if loss < math.inf]
        if len(finite) < doubt.losses:
            return True
        limits = doubt.deviations * np.abs(np.diff(finite, 2)) / _SECOND_DIFFERENCE
        # Wobble dies down with the rate, and the noise of a measurement does not.
        limit, lately = np.median(limits), np.median(limits[-5:])
        return bool(np.median(finite) - self.best > limit or latest > min(2 * limit, 3 * lately))

"""The validation losses of a run, and whether they have risen by more than their noise."""

import math
from dataclasses import dataclass, field

import numpy as np

# The noise is estimated from the latest losses since the best, if there are enough. More would mix in the trend.
FEWEST, MOST = 5, 12
# The lowest of many noisy losses lies two or three deviations under their level, and the estimate itself is rough.
DEVIATIONS = 7
# The median of |a - 2b + c|, for independent normal values of deviation 1.
_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)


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

    def add(self, loss: float, step: int, of_average: bool) -> bool:
        """Returns whether it is the best."""
        self.latest, self.latest_step, self.interval = loss, step, step - self.latest_step
        if improved := loss < self.best:
            self.best, self.best_step, self.best_is_average = loss, step, of_average
        self.since_best = [] if improved else [*self.since_best[1 - MOST :], loss]
        return improved

    def forget_best(self) -> None:
        self.best, self.since_best = math.inf, []

    def has_risen(self, times: int = 1) -> bool:
        """Whether so many of the latest losses are above the best, by more than measuring on a batch would explain."""
        finite, noise = [loss for loss in self.since_best if loss < math.inf], 0.0
        if len(finite) >= FEWEST:
            noise = float(np.median(np.abs(np.diff(finite, 2)))) / _SECOND_DIFFERENCE
        return len(self.since_best) >= times and min(self.since_best[-times:]) > self.best + DEVIATIONS * noise

"""The speed-up of a run, and intervals for means of speed-ups."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator
from scipy import stats

BUDGETS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# A sweep that gains less than this share of its loss from a doubling would turn noise into speed-ups.
LEAST_FALL = 1e-3
# A sweep must fall up to this budget, or it could not show any gain.
LEAST_REACH = 2.0
# Infinite where a run diverged. JSON holds that as null.
Loss = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]


def typical_loss(losses: Sequence[float | None]) -> float:
    """The geometric mean, to suit a sweep in logs, or else the plain mean. Infinite if any run diverged."""
    values = np.array([math.inf if loss is None else loss for loss in losses])
    return float(np.exp(np.log(values).mean()) if values.min() > 0 else values.mean())


@dataclass(frozen=True)
class BudgetSweep:
    """Tuned AdamW's rate and typical validation loss at each budget. The loss is infinite where a run diverged."""

    budgets: Sequence[float]
    rates: Sequence[float]
    losses: Sequence[Loss]

    @property
    def reference(self) -> float:
        """The loss at 1x."""
        return self.losses[self.budgets.index(1.0)]

    def through(self, reference: float) -> "BudgetSweep":
        """The sweep of the same shape whose loss at 1x is `reference`: scaled, or shifted unless all is positive.

        Runs on only some seeds need those seeds' level. The shape of so few would be too noisy to keep falling.
        """
        losses = np.array(self.losses, dtype=float)
        if max(reference, self.reference) < math.inf:
            positive = min(reference, *self.losses) > 0
            losses = losses * (reference / self.reference) if positive else losses + (reference - self.reference)
        losses[self.budgets.index(1.0)] = reference
        return replace(self, losses=tuple(losses.tolist()))

    @property
    def falling(self) -> "BudgetSweep":
        """Up to the last budget before the loss stops falling."""
        falls = [after < before - LEAST_FALL * abs(before) for before, after in pairwise(self.losses)]
        count = [*falls, False].index(False) + 1
        return BudgetSweep(self.budgets[:count], self.rates[:count], self.losses[:count])

    @property
    def fault(self) -> str | None:
        """Why a speed-up on this sweep would mean nothing, if it would."""
        if len(self.budgets) == 1:
            return "AdamW is tuned at the 1x budget only"
        for budget, loss in zip(self.budgets, self.losses, strict=True):
            if loss == math.inf and budget <= LEAST_REACH:
                return f"tuned AdamW diverged at {budget:g}x"
        if (reach := self.falling.budgets[-1]) < LEAST_REACH:
            return f"tuned AdamW's loss stops falling after {reach:g}x (the task overfits, or is solved)"
        return None

    @property
    def overfits(self) -> bool:
        """Whether a longer run ends no lower than one of 1x or less, or is held back by its tuning.

        A best rate that falls as fast as the budget grows takes every run equally far, as stopping early would.
        """
        one, points = self.budgets.index(1.0), list(zip(self.budgets, self.rates, self.losses, strict=True))
        best = min(self.losses[: one + 1])
        longer = [(budget * rate, loss) for budget, rate, loss in points[one + 1 :] if loss < math.inf]
        held_back = bool(longer) and longer[-1][0] <= self.budgets[one - 1] * self.rates[one - 1]
        return held_back or any(loss >= best - LEAST_FALL * abs(best) for _, loss in longer)

    def speed_up(self, loss: float | None) -> float:
        """The budget at which the falling part reaches `loss`, clipped to its ends. A diverged run gets the lowest.

        It is interpolated in log budget and log loss, or in plain loss where the sweep is not all positive.
        """
        budgets, losses = self.falling.budgets, self.falling.losses
        if loss is None or loss >= losses[0]:
            return budgets[0]
        if loss <= losses[-1]:
            return budgets[-1]
        scale = np.log if losses[-1] > 0 else np.asarray
        return float(np.exp(np.interp(scale(loss), scale(losses[::-1]), np.log(budgets[::-1]))))

    def is_off(self, loss: float | None) -> bool:
        return loss is None or not self.falling.losses[-1] <= loss <= self.losses[0]

    def loss_ratio(self, loss: float | None) -> float | None:
        """`loss` over tuned AdamW's at 1x: infinite for a diverged run, and `None` unless both are positive."""
        if loss is None:
            return math.inf
        return loss / self.reference if loss > 0 and 0 < self.reference < math.inf else None

    def excess(self, loss: float) -> float:
        """A cost that rises with `loss`: the log of its ratio to tuned AdamW's at 1x, where that is positive."""
        if not 0 < self.reference < math.inf:
            return loss
        return math.log(max(loss / self.reference, sys.float_info.min))


@dataclass(frozen=True)
class Estimate:
    """A geometric mean, with its 95% interval where there is more than one sample."""

    value: Loss
    low: float | None = None
    high: float | None = None


def estimate(values: Sequence[Sequence[float]]) -> Estimate | None:
    """From `[tasks][seeds]` positive values, by Student's t on their logs.

    With several tasks the samples are the tasks' means, so the interval covers the choice of tasks as well as seeds.
    """
    if not values:
        return None
    logs = np.log(values[0]) if len(values) == 1 else np.array([np.log(seeds).mean() for seeds in values])
    if len(logs) == 1 or not np.isfinite(logs).all():
        return Estimate(math.exp(logs.mean()))
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return Estimate(*(math.exp(logs.mean() + shift) for shift in (0, -reach, reach)))

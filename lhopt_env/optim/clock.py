"""When decisions fall, and the base schedule. All positions are in units of the budget."""

import math

import numpy as np

DECISIONS = 32
LONGEST_WINDOW = 500
MOST_STEPS = 10**9
# Past the budget the schedule has reached zero. This keeps a run learning without undoing its decay.
RATE_PAST_BUDGET = 0.02


class Clock:
    """Window k of n ends at `2k + (budget - 2n) (k / n)^2`, so that a bad start is mended early.

    The first window runs at the starting values, so there is one more window than there are decisions.
    """

    def __init__(self, budget: int, decisions: int | None, update_cost: float) -> None:
        if budget > MOST_STEPS:
            raise ValueError(f"A budget of {budget:,} steps is over the limit of {MOST_STEPS:,}.")
        self.budget = budget
        # No window is shorter than a step with its update, so that none can be stepped over.
        stride = math.ceil(1 + update_cost)
        windows = max(2, min((decisions or DECISIONS) + 1, budget // stride))
        shortest = max(1, min(2 * stride, budget // windows))
        k = np.arange(windows + 1)
        edges = np.minimum(shortest * k + np.floor(max(0, budget - shortest * windows) * (k / windows) ** 2), budget)
        lengths = np.diff(edges)
        parts = np.maximum(1, np.ceil(lengths / (LONGEST_WINDOW * stride))) if decisions is None else np.ones(windows)
        ends = [np.linspace(a, b, int(n) + 1)[1:] for a, b, n in zip(edges[:-1], edges[1:], parts, strict=True)]
        self.ends = np.concatenate(ends).round()
        self.share = np.repeat(1 / parts, parts.astype(int))
        """`[windows]`: less than 1 for a part of a window that was split."""
        steps = np.maximum(1, np.diff(self.ends, prepend=0) // stride).astype(int)
        self.spacing = np.minimum(steps, np.clip(steps // 4, 4, 16))
        """`[windows]`: steps between samples of the statistics. Closer is less noisy, and costs more."""

    @property
    def decisions(self) -> int:
        return len(self.ends) - 1


def trapezoid(position: np.ndarray, budget: int, warmup: float, decay: float) -> np.ndarray:
    """The factor on the rate for an update at `position`, which is 1 at the first step."""
    rise = position / max(1.0, warmup * budget)
    fall = np.maximum(budget - position + 1, 1) / max(1.0, decay * budget)
    return np.minimum(np.minimum(rise, fall), 1.0)

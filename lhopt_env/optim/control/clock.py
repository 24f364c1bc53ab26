"""Where a run stands, when its decisions fall, and the base schedule. All positions are in units of the budget."""

import math

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.settings import OptimSettings

DECISIONS = 32
LONGEST_WINDOW = 500
MOST_STEPS = 10**9
# Past the budget the schedule has reached zero. This keeps a run learning without undoing its cool-down.
RATE_PAST_BUDGET = 0.02


class Windows:
    """Window k of n ends at `2k + (budget - 2n) (k / n)^2`, so that a bad start is mended early.

    The first window runs at the starting values, so there is one more window than there are decisions.
    """

    def __init__(self, budget: int, decisions: int | None, update_cost: float) -> None:
        if budget > MOST_STEPS:
            raise ValueError(f"A budget of {budget:,} steps is over the limit of {MOST_STEPS:,}.")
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


def trapezoid(position: np.ndarray, budget: int, warmup: float, cooldown: float) -> np.ndarray:
    """The factor on the rate for an update at `position`, which is 1 at the first step."""
    rise = position / max(1.0, warmup * budget)
    fall = (budget + 1 - position) / max(1.0, cooldown * budget)
    return np.minimum(np.minimum(rise, np.maximum(fall, 1 / max(1.0, cooldown * budget))), 1.0)


class ClockState(State):
    steps: np.ndarray = entry()
    updates: np.ndarray = entry()
    window: np.ndarray = entry()
    window_steps: np.ndarray = entry()


class Clock:
    """Each property is `[members]`."""

    def __init__(self, members: int, budget: int, settings: OptimSettings) -> None:
        self.budget, self._settings, self._cost = budget, settings, settings.update_cost
        self.windows = Windows(budget, settings.decisions, settings.update_cost)
        self.state = ClockState(members)
        self.refresh()

    def refresh(self) -> None:
        """Works out what follows from the state."""
        window = self.state.window.astype(int)
        self._window_end, self.share = self.windows.ends[window], self.windows.share[window]
        self._spacing = self.windows.spacing[window].astype(float)

    def count_step(self, active: np.ndarray) -> None:
        self.state.steps += active
        self.state.window_steps += active

    def count_update(self, due: np.ndarray) -> None:
        self.state.updates += due

    def next_window(self, rows: np.ndarray) -> None:
        self.state.window = np.minimum(self.state.window + rows, self.windows.decisions)
        self.state.window_steps[rows] = 0
        self.refresh()

    @property
    def position(self) -> np.ndarray:
        """How much of the budget is used up."""
        return self.state.steps + self._cost * self.state.updates if self._cost else self.state.steps

    @property
    def progress(self) -> np.ndarray:
        return np.minimum(self.position / self.budget, 1)

    @property
    def window_over(self) -> np.ndarray:
        return self.position >= self._window_end

    @property
    def finished(self) -> np.ndarray:
        return self.position >= self.budget

    def is_consistent(self) -> bool:
        """Whether a loaded state of one member stands in its window, as it would if it came from this clock."""
        window, ends, state = int(self.state.window[0]), self.windows.ends, self.state
        if window >= len(ends):
            return False
        opened, position = ends[window - 1] if window else 0, self.position[0]
        begun = position - state.window_steps[0] * (1 + self._cost) <= opened + self._cost
        return bool(begun and opened <= position and (position < ends[window] or self.finished[0]))

    def steps_to_sample(self, ahead: int = 0) -> np.ndarray:
        """0 at a step that is sampled, and 1 at the step before it."""
        return (-ahead - self.state.window_steps) % self._spacing

    def is_last(self, ahead: int = 0) -> np.ndarray:
        """Whether an update at this step would use up the budget."""
        position = self.position + ahead
        return (position >= self.budget - self._cost) & (position < self.budget + 1)

    def schedule(self, ahead: int = 0) -> np.ndarray:
        """The base schedule's factor on the rate."""
        settings, position = self._settings, self.position + ahead
        if settings.shape == "constant":
            return np.ones_like(position)
        factor = trapezoid(position, self.budget, settings.warmup, settings.decay)
        factor[position >= self.budget + 1] = RATE_PAST_BUDGET
        return factor

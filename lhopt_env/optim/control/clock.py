"""Where a run stands, when its decisions fall, and the base schedule. All positions are in units of the budget."""

import math
from typing import Any

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.elementwise import ARRAYS, FLOATS, Elementwise, count_up
from lhopt_env.optim.settings import OptimSettings

DECISIONS = 32
LONGEST_WINDOW = 500
MOST_STEPS = 10**9
# Past the budget the schedule has reached zero. This keeps a run learning without undoing its cool-down.
RATE_PAST_BUDGET = 0.02
# An open-ended run begins like one of the first budget. A longer geometric one, like one of the second.
OPEN_PACE, LONGEST_PACE = 300, 4000
# Such a run then stays at this progress, at the end of the schedule's plateau, while its horizon recedes.
HELD_PROGRESS = 0.2
# How much the moves count meanwhile, other than the global rate's. More adapts sooner, and drifts further.
HELD_SHARE = 0.5
# A geometric window is this share of the run so far, until that progress. Shorter ones react sooner, and see less.
GROWTH, FIRST_WINDOW = 1 / 4, 2
# A run that had cooled warms up over at least this share of its new budget. Its rates are no longer the low first ones.
REWARMING = 0.02
# After a cool-down over less than this share of the run, the average is better than the last weights.
FULL_COOLDOWN = 0.4
# The tracker "early" has fallen to a half after this many updates, when the moments have filled.
EARLY = 30


def _quadratic(budget: int, decisions: int, stride: int) -> np.ndarray:
    windows = max(2, min(decisions + 1, budget // stride))
    shortest, k = max(1, min(2 * stride, budget // windows)), np.arange(windows + 1)
    return np.minimum(shortest * k + np.floor(max(0, budget - shortest * windows) * (k / windows) ** 2), budget)


def _geometric(budget: int, stride: int) -> np.ndarray:
    shortest, edges = max(1, min(FIRST_WINDOW * stride, budget // 2)), [0]
    while len(edges) < 3 or edges[-1] < budget:
        end = edges[-1] + max(shortest, round(GROWTH * min(edges[-1], HELD_PROGRESS * budget)))
        edges.append(budget if end + shortest > budget and len(edges) > 1 else end)
    return np.array(edges, dtype=float)


class Windows:
    """Window k of n ends at `2k + (budget - 2n) (k / n)^2`, so that a bad start is mended early.

    The first window runs at the starting values, so there is one more window than there are decisions. With a `pace`,
    the first windows are those of that shorter budget, and the next ones grow geometrically until they meet our own.
    """

    def __init__(self, budget: int, settings: OptimSettings, pace: int | None = None) -> None:
        if budget > MOST_STEPS:
            raise ValueError(f"A budget of {budget:,} steps is over the limit of {MOST_STEPS:,}.")
        # No window is shorter than a step with its update, so that none can be stepped over.
        self._stride = stride = math.ceil(1 + settings.update_cost)
        decisions, self.geometric = settings.decisions, settings.clock == "geometric" and settings.decisions is None
        edges, held = _quadratic(budget, decisions or DECISIONS, stride), slice(0)
        if self.geometric:
            edges = _geometric(budget, stride)
        elif pace is not None:
            early = _quadratic(max(pace, 2 * stride), decisions or DECISIONS, stride)
            k = math.ceil(HELD_PROGRESS**0.5 * (len(early) - 1))
            paced = list(early[: k + 1])
            while paced[-1] < HELD_PROGRESS * budget:
                paced.append(min(budget, max(paced[-1] + stride, paced[-1] * (1 + 1 / k) ** 2 // 1)))
            edges, held = np.concatenate([paced, edges[edges >= paced[-1] + stride]]), slice(k, len(paced) - 1)
        self._edges, self._lengths = edges, np.diff(edges)
        split = decisions is None and not self.geometric
        self._parts = np.maximum(1, np.ceil(self._lengths / (LONGEST_WINDOW * stride) * split))
        self._first, self._shares = np.cumsum(self._parts) - self._parts, 1 / self._parts
        self._shares[held] *= HELD_SHARE
        self.decisions = int(self._parts.sum()) - 1

    def at(self, window: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each window's end; the share in which moves count there; and the steps between samples of the statistics."""
        whole = self._first.searchsorted(window, "right") - 1
        part, length = window - self._first[whole], self._lengths[whole] / self._parts[whole]
        start, end = ((each * length + self._edges[whole]).round() for each in (part, part + 1))
        steps = np.maximum(1, (end - start) // self._stride)
        # Closer samples are less noisy, and cost more.
        return end, self._shares[whole], np.minimum(steps, np.minimum(np.maximum(steps // 4, 4), 16))

    def around(self, position: np.ndarray) -> np.ndarray:
        """The window of the step after `position`."""
        whole = np.minimum(self._edges.searchsorted(position, "right"), len(self._lengths)) - 1
        part = (position - self._edges[whole]) * self._parts[whole] // np.maximum(self._lengths[whole], 1)
        # The ends are rounded, so it may be the window before or after.
        before = np.maximum(self._first[whole] + part - 1, 0)
        return np.minimum(before + sum(self.at(before + k)[0] <= position for k in (0, 1)), self.decisions)

    @property
    def ends(self) -> np.ndarray:
        return self.at(np.arange(self.decisions + 1))[0]


class ClockState(State):
    steps: np.ndarray = entry()
    updates: np.ndarray = entry()
    window: np.ndarray = entry()
    window_steps: np.ndarray = entry()
    changed_at: np.ndarray = entry()
    """The position at which the budget was last changed."""
    changed_factor: np.ndarray = entry()
    """The schedule's factor there, from which it goes on."""


class Clock:
    """Each property is `[members]`. A run is open-ended if it has no budget, or if the settings hide it."""

    def __init__(self, members: int, budget: int | None, settings: OptimSettings) -> None:
        self._settings, self._cost, self.state = settings, settings.update_cost, ClockState(members)
        self._plan(budget)
        self.refresh()

    def _plan(self, budget: int | None) -> None:
        settings = self._settings
        known = None if settings.open_ended else budget
        self.windows = Windows(known or MOST_STEPS, settings, OPEN_PACE if known is None else None)
        self.budget, self.open_ended = budget, known is None
        self._end, self._known_end = budget or math.inf, known or math.inf
        self._pace = min(known or OPEN_PACE, LONGEST_PACE if self.windows.geometric else math.inf)

    def change_budget(self, budget: int | None) -> None:
        """The schedule goes on from its present factor: down to the new end, or first up again."""
        state, factor = self.state, self.schedule() * (self.position > 0)
        self._plan(budget)
        state.changed_at, state.changed_factor = self.position.copy(), factor
        state.window = self.windows.around(self.position)
        self.refresh()

    def open_window_here(self) -> None:
        """For a run that has so far kept another clock."""
        self.state.window, self.state.window_steps[:] = self.windows.around(self.position), 0

    def refresh(self) -> None:
        """Works out what follows from the state."""
        state, settings = self.state, self._settings
        self._open_window()
        warmup = settings.warmup * (self._pace if self.open_ended else self._end)
        self._rise = np.maximum(1.0, np.maximum(warmup, REWARMING * (state.changed_at > 0) * self._pace))
        self._rise_from = state.changed_at - state.changed_factor * self._rise
        left = (self._known_end + 1 - state.changed_at) / np.maximum(state.changed_factor, 1e-12)
        self._fall = np.maximum(1.0, np.minimum(0 if self.open_ended else settings.decay * self._end, left))

    def _open_window(self) -> None:
        end, self.share, self._spacing = self.windows.at(self.state.window)
        self._window_end = np.minimum(end, self._end)
        self.length = self._horizon(end) if self.open_ended else 0 * end + self._end
        """The budget. In an open-ended run, the horizon of this window."""

    def count_step(self, active: np.ndarray) -> None:
        count_up(self.state.steps, active)
        count_up(self.state.window_steps, active)

    def count_update(self, due: np.ndarray) -> None:
        count_up(self.state.updates, due)

    def next_window(self, rows: np.ndarray) -> None:
        self.state.window = np.minimum(self.state.window + rows, self.windows.decisions)
        self.state.window_steps[rows] = 0
        self._open_window()

    @property
    def position(self) -> np.ndarray:
        """How much of the budget is used up."""
        return self.state.steps + self._cost * self.state.updates if self._cost else self.state.steps

    @property
    def progress(self) -> np.ndarray:
        """Zero in a run without a budget."""
        return np.minimum(self.position / self._end, 1)

    def _horizon(self, position: np.ndarray) -> np.ndarray:
        """The budget that the run is paced for."""
        return np.minimum(np.maximum(position / HELD_PROGRESS, self._pace), self._known_end)

    def readings(self) -> dict[str, np.ndarray]:
        """What an agent is told. The policies of the quadratic clock never met a run longer than `LONGEST_PACE`."""
        horizon = self._horizon(self.position)
        steps = np.minimum(horizon, LONGEST_PACE) if self.open_ended and not self.windows.geometric else horizon
        early = EARLY / (EARLY + self.state.updates)
        return {"progress": np.minimum(self.position / horizon, 1), "early": early, "log-steps": np.log(steps)}

    @property
    def fading(self) -> np.ndarray:
        """How much a move counts now. An agent that answered the cool-down in full would undo it."""
        return self.schedule(1) ** 2 if self.windows.geometric else np.ones_like(self.position)

    @property
    def window_schedule(self) -> np.ndarray:
        """The base schedule in the middle of the steps of this window."""
        if self._settings.shape == "constant":
            return np.ones_like(self.position)
        middle = self.position - np.maximum(self.state.window_steps - 1, 0) / 2
        return self._trapezoid(ARRAYS, middle, self._rise_from, self._rise, self._fall)

    @property
    def window_over(self) -> np.ndarray:
        return self.position >= self._window_end

    @property
    def first_window_over(self) -> bool:
        return self.position.item(0) >= self._window_end.item(0)

    @property
    def finished(self) -> np.ndarray:
        return self.position >= self._end

    @property
    def first_finished(self) -> bool:
        """`finished` of the first member, in a tenth of the time."""
        return self.position.item(0) >= self._end

    @property
    def cooled(self) -> np.ndarray:
        """Whether the run has ended after a cool-down so long that its last weights are as good as an average."""
        return self.finished & (self._fall >= FULL_COOLDOWN * self._known_end) & (self._settings.shape != "constant")

    def is_consistent(self) -> bool:
        """Whether a loaded state of one member stands in its window, as it would if it came from this clock."""
        state, position = self.state, self.position[0]
        if state.window[0] > self.windows.decisions:
            return False
        opened = self.windows.at(state.window - 1)[0][0] if state.window[0] else 0
        begun = position - (state.window_steps[0] + 1) * (1 + self._cost) < max(opened, state.changed_at[0])
        # A decision is still to come if `validate` was interrupted.
        within = position < self._window_end[0] + 1 + self._cost or self.finished[0]
        return bool(begun and opened <= position and within)

    def steps_to_sample(self, ahead: int = 0) -> np.ndarray:
        """0 at a step that is sampled, and 1 at the step before it."""
        return (-ahead - self.state.window_steps) % self._spacing

    def is_last(self, ahead: int = 0) -> np.ndarray:
        """Whether an update at this step would use up the budget."""
        position = self.position + ahead
        return (position >= self._known_end - self._cost) & (position < self._known_end + 1)

    def schedule(self, ahead: int = 0) -> np.ndarray:
        """The base schedule's factor on the rate: a trapezoid, in which the first step has position 1."""
        if self._settings.shape == "constant":
            return np.ones_like(self.position)
        if len(position := self.position) == 1:
            return np.array(
                [
                    self._trapezoid(
                        FLOATS, position.item() + ahead, self._rise_from.item(), self._rise.item(), self._fall.item()
                    )
                ]
            )
        return self._trapezoid(ARRAYS, position + ahead, self._rise_from, self._rise, self._fall)

    def _trapezoid(self, on: Elementwise, position: Any, rise_from: Any, rise: Any, fall: Any) -> Any:
        left = self._known_end + 1 - position
        factor = on.minimum(on.minimum((position - rise_from) / rise, on.maximum(left, 1) / fall), 1.0)
        return on.where(left <= 0, RATE_PAST_BUDGET, factor)

"""How often a run meets the same examples again. A run that does can overfit, which no training statistic shows."""

from collections.abc import Sequence

import numpy as np

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.elementwise import count_up
from lhopt_env.optim.heuristics.base import Adjustment, Evidence, Heuristic
from lhopt_env.optim.params import Param, trainable_size
from lhopt_env.optim.settings import OptimSettings

# An open-ended run has no last step at which to take its hook off the model, so it waits only this long for a repeat.
LONGEST_OPEN_PASS = 200
# Another waits for this share of its budget, since fewer passes do little harm.
LONGEST_PASS = 0.3
MARKED_EXAMPLES, MARKING_STEPS = 64, 8
# After this many passes their length is known well enough, and watching ends.
ENOUGH_PASSES = 4


class RepeatState(State):
    marks: np.ndarray = entry(MARKED_EXAMPLES)
    """Each is a fingerprint plus 1, so that 0 is none."""
    visits: np.ndarray = entry(MARKED_EXAMPLES)
    watched: np.ndarray = entry()
    batch: np.ndarray = entry()
    rate: np.ndarray = entry()
    """Passes over the data per step."""
    decided_rate: np.ndarray = entry()
    """That at the last decision."""
    done: np.ndarray = entry()
    """Whether watching has ended."""


class Repeats(Heuristic):
    """Marks some examples of the first steps, and counts the later steps in which each appears."""

    name = "repeats"
    state: RepeatState

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings) -> None:
        self._weights = trainable_size(params)
        self._scales_decay = settings.relative_to == "tensor"
        self.state = RepeatState(members)

    @property
    def watching(self) -> np.ndarray:
        return self.state.done == 0

    def see(self, rows: np.ndarray, examples: Sequence[np.ndarray], ranks: Ranks | None = None) -> None:
        """Takes the fingerprints of a step, for each of the `rows` that are `watching`. All `ranks` must call."""
        state, members = self.state, rows.nonzero()[0]
        for member, own in zip(members.tolist(), examples, strict=True):
            own = np.sort(own) + 1.0
            found = own.searchsorted(state.marks[member], "right") > own.searchsorted(state.marks[member])
            state.visits[member] += found if ranks is None else ranks.sum(found) > 0
            if state.watched.item(member) < MARKING_STEPS:
                self._mark(member, np.unique(own if ranks is None else np.concatenate(ranks.gather(own))))
        count_up(state.watched, rows)
        if np.count_nonzero(state.visits):
            # The middle half ignores the few examples that are common in any data, such as a blank line.
            taken, place = (state.marks > 0).sum(1, keepdims=True), np.arange(MARKED_EXAMPLES)[::-1]
            middle = (place >= taken // 4) & (place < taken - taken // 4)
            state.rate = ratio((np.sort(state.visits) * middle).sum(1), middle.sum(1) * state.watched)
            count_up(state.done, rows & (state.rate * state.watched >= ENOUGH_PASSES))

    def _mark(self, member: int, examples: np.ndarray) -> None:
        marks = self.state.marks[member]
        self.state.batch[member] += len(examples) / MARKING_STEPS
        if (taken := np.count_nonzero(marks)) < len(marks):
            new = np.setdiff1d(examples, marks)[: len(marks) - taken]
            marks[taken : taken + len(new)] = new

    def adjust(self, adjustment: Adjustment) -> None:
        """A decay that falls with the root of the budget counts only distinct batches. A repeat tells nothing."""
        if self._scales_decay:
            passes = np.maximum(self.state.decided_rate * adjustment.budget, 1)
            log = adjustment.log_weight_decay + np.log(passes)[:, None] / 2
            # No run has less than one batch.
            adjustment.log_weight_decay = np.minimum(log, np.log(adjustment.budget)[:, None] / 2)

    def decide(self, evidence: Evidence) -> None:
        state, clock = self.state, evidence.clock
        np.copyto(state.decided_rate, state.rate, where=evidence.rows)
        longest = LONGEST_OPEN_PASS if clock.open_ended else LONGEST_PASS * clock.length
        state.done += evidence.rows & (state.rate == 0) & (state.watched > longest)

    def readings(self, clock: Clock) -> dict[str, np.ndarray]:
        state = self.state
        return {
            "log-passes": np.log1p(state.rate * clock.state.steps),
            "log-planned-passes": np.log1p(ratio(state.rate * clock.state.steps, clock.readings()["progress"])),
            "log-weights-per-example": np.log1p(ratio(self._weights * state.rate, state.batch)),
        }

"""The finite check and its counts."""

import numpy as np

from lhopt_env.observers.state import State, entry


class InvalidState(State):
    skipped: np.ndarray = entry()
    in_a_row: np.ndarray = entry()
    in_window: np.ndarray = entry()
    excused: np.ndarray = entry()
    """Invalid steps that were no fault of the run. They count neither in a row nor in the window."""


class InvalidSteps:
    def __init__(self, members: int, patience: int) -> None:
        self.patience, self.state = patience, InvalidState(members)

    def check(self, norms: np.ndarray, active: np.ndarray) -> np.ndarray:
        """Counts a step of the members `active`, and returns where it is valid."""
        state, valid = self.state, active & np.isfinite(norms)
        if np.count_nonzero(valid) == len(valid):
            state.in_a_row.fill(0)
        else:
            invalid = active & ~valid
            state.skipped += invalid
            state.in_window += invalid
            state.in_a_row = (state.in_a_row + invalid) * ~valid
        return valid

    def excuse(self, *, skipped: bool) -> None:
        """A single member's last step was a float16 overflow, which was `skipped`, or had no gradient at all."""
        self.state.in_a_row -= 1
        self.state.in_window -= 1
        self.state.excused += 1
        self.state.skipped -= not skipped

    @property
    def out_of_patience(self) -> np.ndarray:
        return self.state.in_a_row > self.patience

    def start_epoch(self, rows: np.ndarray) -> None:
        self.state.in_a_row[rows] = 0

    def next_window(self, rows: np.ndarray) -> None:
        self.state.in_window[rows] = 0

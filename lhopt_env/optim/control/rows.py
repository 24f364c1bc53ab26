"""Which parameter each row of an agent's per-tensor observation and action stands for."""

from collections.abc import Sequence

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.params import Param
from lhopt_env.policy.settings import PolicySettings


class RowState(State):
    place: np.ndarray = entry("params")
    """The row plus 1, so that 0 is none."""
    updates: np.ndarray = entry("params")
    """Each parameter's updates before this window."""


class TensorRows:
    """The trainable tensors come first. One that is thawed or added later takes the next row, if there is one."""

    def __init__(self, params: Sequence[Param], members: int, settings: PolicySettings) -> None:
        self._trainable = np.array([param.trainable and param.size > 0 for param in params])
        self._most, self.state = settings.tensors if settings.per_tensor else 0, RowState(members, params=len(params))
        self.refresh()

    def admit(self, updates: np.ndarray) -> None:
        """Gives a row to each parameter that lacks one and is trainable, or has had `[members, params]` updates."""
        if np.count_nonzero(self.state.place) < self.state.place.size:
            place = self.state.place.max(0)
            new = (self._trainable | updates.any(0)) & (place == 0)
            self.state.place[:] = place + new * (place.max() + new.cumsum())
            self.refresh()

    def refresh(self) -> None:
        place = self.state.place[0]
        self.indices = place.argsort()[np.count_nonzero(place == 0) :][: self._most]
        """The parameter of each row that holds one."""

    @property
    def count(self) -> int:
        """Of all rows, the empty ones too."""
        return len(self.indices) if self._most is None else self._most

    def gather(self, values: np.ndarray, axis: int = 1) -> np.ndarray:
        """Takes an axis of params to one of rows."""
        held, empty = values.take(self.indices, axis), self.count - len(self.indices)
        if not empty:
            return held
        return np.concatenate([held, np.zeros((*held.shape[:axis], empty, *held.shape[axis + 1 :]), held.dtype)], axis)

    def scatter(self, rows: np.ndarray) -> np.ndarray:
        """The way back, with zeros for a parameter that has no row."""
        values, indices = np.zeros((*self.state.place.shape, *rows.shape[2:])), self.indices
        values[:, indices] = rows[:, : len(indices)]
        return values

    def next_window(self, members: np.ndarray, updates: np.ndarray) -> None:
        self.state.updates[members] = updates[members]

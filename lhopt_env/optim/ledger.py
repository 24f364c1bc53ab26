"""The optimiser's bookkeeping: small arrays with a row per member, all zero at the start of a run."""

from typing import TYPE_CHECKING, Any

import numpy as np


def some(values: np.ndarray) -> bool:
    """`values.any()`, in a third of the time. A small model's step asks a dozen such questions."""
    return bool(np.count_nonzero(values))


def every(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(values) == values.size)


class Ledger:
    """A set of named arrays, so that restarting a member, saving and loading are written once."""

    def __init__(self, members: int, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            setattr(self, name, np.zeros((members, *shape)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...
        def __setattr__(self, name: str, value: np.ndarray) -> None: ...

    def clear(self, rows: np.ndarray) -> None:
        for array in vars(self).values():
            array[rows] = 0

    def save(self) -> dict[str, Any]:
        return {name: array.tolist() for name, array in vars(self).items()}

    def load(self, saved: dict[str, Any]) -> None:
        for name, array in vars(self).items():
            # Slots that were added since, and arrays that an earlier release did not have, keep their zeros.
            values = np.array(saved.get(name, ()), dtype=float)
            if values.size:
                array[tuple(map(slice, values.shape))] = values

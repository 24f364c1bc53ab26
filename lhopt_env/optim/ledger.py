"""The optimiser's bookkeeping: small arrays with a row per member, all zero at the start of a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lhopt_env.devices import upload
from lhopt_env.optim.resident import Resident, fetch, possibly


def some(values: Any) -> bool:
    """`values.any()`, in a third of the time. A small model's step asks a dozen such questions.

    Of an array on a device it says whether one may be true. What it guards must do no harm where none is.
    """
    return bool(np.count_nonzero(values if type(values) is np.ndarray else possibly(values)))


def every(values: Any) -> bool:
    """Whether all are known to be true, which on a device they never are."""
    return type(values) is np.ndarray and bool(np.count_nonzero(values) == values.size)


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


@contextmanager
def resident(entries: Sequence[tuple[Ledger, str]], device: torch.device) -> Iterator[None]:
    """Inside, these entries are on the device. Leaving waits for it, and reads them all at once."""
    for book, name in entries:
        values = getattr(book, name)
        setattr(book, name, Resident(upload(values, device), values != 0))
    try:
        yield
    finally:
        for (book, name), values in zip(entries, fetch(*(getattr(*entry) for entry in entries)), strict=True):
            setattr(book, name, values)

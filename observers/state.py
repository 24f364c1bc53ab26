"""Typed state: small arrays on the host, with a row per member, all zero at the start of a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np


class _Entry(NamedTuple):
    axes: tuple[str | int, ...]


def entry(*axes: str | int) -> Any:
    """Declares an array `[members, *axes]`. An axis is a length, or the name of one that the constructor is given."""
    return _Entry(axes)


class State:
    """A subclass's entries are its schema. They are saved under their names, so renaming one needs a migration."""

    def __init__(self, members: int, **lengths: int) -> None:
        for name, declared in vars(type(self)).items():
            if isinstance(declared, _Entry):
                shape = (lengths[axis] if isinstance(axis, str) else axis for axis in declared.axes)
                setattr(self, name, np.zeros((members, *shape)))

    def clear(self, rows: np.ndarray) -> None:
        for array in vars(self).values():
            array[rows] = 0

    def copy_member(self, source: int, target: int) -> None:
        for array in vars(self).values():
            array[target] = array[source]

    def continue_from(self, earlier: Self) -> None:
        """Takes the values of a state with fewer parameters."""
        for name, values in vars(earlier).items():
            getattr(self, name)[tuple(map(slice, values.shape))] = values

    def save(self) -> dict[str, Any]:
        return {name: array.tolist() for name, array in vars(self).items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        if odd := saved.keys() ^ vars(self).keys():
            name = min(odd)
            raise ValueError(f"The saved state {'has an unknown' if name in saved else 'lacks the'} entry {name!r}.")
        for name, array in vars(self).items():
            values = np.array(saved[name], dtype=float)
            if values.shape != array.shape and (values.size or array.size):
                raise ValueError(f"The saved entry {name!r} has shape {values.shape[1:]}, not {array.shape[1:]}.")
            array[...] = values.reshape(array.shape)

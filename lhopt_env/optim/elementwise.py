"""Lets one formula run on a stack's arrays, or on a single run's floats, which is ten times as quick as NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Elementwise(NamedTuple):
    maximum: Callable[[Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    where: Callable[[Any, Any, Any], Any]
    sqrt: Callable[[Any], Any]
    column: Callable[[np.ndarray], Any]
    """Takes a `[members]` array to what broadcasts over the parameters."""


ARRAYS = Elementwise(np.maximum, np.minimum, np.where, np.sqrt, lambda values: values[:, None])
FLOATS = Elementwise(
    max, min, lambda condition, first, second: first if condition else second, math.sqrt, np.ndarray.item
)


def count_up(counts: np.ndarray, rows: np.ndarray) -> None:
    """`counts += rows`, which NumPy is slow to do for a single number."""
    if len(counts) == 1:
        counts[0] += rows.item()
    else:
        counts += rows

"""Lets one formula run on a stack's arrays, or on a single run's floats, which is ten times as quick as NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Elementwise(NamedTuple):
    maximum: Callable[[Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    where: Callable[[Any, Any, Any], Any]


ARRAYS = Elementwise(np.maximum, np.minimum, np.where)
FLOATS = Elementwise(max, min, lambda condition, first, second: first if condition else second)

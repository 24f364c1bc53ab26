"""The net move of the weights over a window. It sums every gradient of the window, and not only the sampled ones."""

from typing import NamedTuple

import numpy as np

from lhopt_env.observers.statistics import log_ratio, ratio
from lhopt_env.observers.sums import DotProducts


class Moves(NamedTuple):
    """Each is `[members, scopes]`. Two letters name a dot product, as in `Sums`.

    w is the weights now, d their move over this window, and e their move over the window before.
    """

    ww: np.ndarray
    dd: np.ndarray
    ee: np.ndarray
    de: np.ndarray
    dw: np.ndarray
    walk: np.ndarray
    """What `dd` would be if the gradients were independent noise."""
    rates: np.ndarray
    """The sum over the weights of the squared rate, before the base schedule."""
    shapes: np.ndarray
    """The sum over the weights of the square of the RMS that is usual for their tensor's shape."""


move_products = DotProducts.named(Moves._fields[:5], "wde")


def random_walk(updates: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """The expected squared length of so many unit steps, where steps k apart have a correlation of beta^k."""
    return (updates * (1 - beta**2) - 2 * beta * (1 - beta**updates)) / (1 - beta) ** 2


def log_rate_over_weights(m: Moves) -> np.ndarray:
    """log lr / RMS(w)."""
    return log_ratio(m.rates, m.ww) / 2


def log_rate_over_shape(m: Moves) -> np.ndarray:
    """log lr / s, where s is the usual RMS for the shape: 1 / sqrt(fan-in) for a layer's matrix."""
    return log_ratio(m.rates, m.shapes) / 2


def log_straightness(m: Moves) -> np.ndarray:
    """log |d| over that of a random walk: positive for weights that are on their way, negative for ones that jitter."""
    return log_ratio(m.dd, m.walk) / 2


def cosine_consecutive_moves(m: Moves) -> np.ndarray:
    """d.e / |d| |e|. It is -1/2 for weights that only jitter around one point."""
    return ratio(m.de, np.sqrt(m.dd * m.ee))


def cosine_move_weights(m: Moves) -> np.ndarray:
    """d.v / |d| |v|, where v is the middle of the move. It is positive while the weights grow."""
    return ratio(m.dw - m.dd / 2, np.sqrt(m.dd * np.maximum(m.ww - m.dw + m.dd / 4, 0)))

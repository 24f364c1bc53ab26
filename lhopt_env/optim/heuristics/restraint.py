"""Holds back a run whose validation loss has risen."""

import math

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.heuristics.base import Adjustment, Heuristic

# What each rise multiplies the weight decay and the rate by. A firmer answer ruins a run whose rise was only noise.
DECAY_FACTOR, RATE_FACTOR = 2.0, 0.5


class RestraintState(State):
    rises: np.ndarray = entry()
    best_rates: np.ndarray = entry("params")
    """The rates at the best validation loss."""
    ceilings: np.ndarray = entry("params")
    """Zero for none."""


class Restraint(Heuristic):
    """More weight decay and a lower rate, on top of the agent's. It does nothing until whoever validates calls it."""

    name = "restraint"
    state: RestraintState

    def __init__(self, members: int, params: int) -> None:
        self.state = RestraintState(members, params=params)

    def tighten(self) -> None:
        """The ceiling keeps the agent from undoing it."""
        self.state.rises += 1
        self.state.ceilings[:] = self.state.best_rates

    def adjust(self, adjustment: Adjustment) -> None:
        rises, ceilings = self.state.rises[:, None], self.state.ceilings
        adjustment.log_weight_decay = adjustment.log_weight_decay + rises * math.log(DECAY_FACTOR)
        adjustment.log_damping -= rises * math.log(RATE_FACTOR)
        adjustment.highest_rate = np.minimum(adjustment.highest_rate, np.where(ceilings, ceilings, np.inf))

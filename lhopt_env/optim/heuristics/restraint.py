"""Holds back a run whose validation loss has risen."""

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.heuristics.base import Adjustment, Heuristic


class RestraintState(State):
    log_weight_decay: np.ndarray = entry()
    log_damping: np.ndarray = entry()


class Restraint(Heuristic):
    """More weight decay and a lower rate, on top of the agent's. It does nothing until whoever validates sets it."""

    name = "restraint"
    state: RestraintState

    def __init__(self, members: int) -> None:
        self.state = RestraintState(members)

    def adjust(self, adjustment: Adjustment) -> None:
        adjustment.log_weight_decay = adjustment.log_weight_decay + self.state.log_weight_decay[:, None]
        adjustment.log_damping += self.state.log_damping[:, None]

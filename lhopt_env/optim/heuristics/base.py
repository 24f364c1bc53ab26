"""The interface of a hand-set prior. The core runs without any."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lhopt_env.observers.state import State
from lhopt_env.optim.control.clock import Clock


@dataclass
class Start:
    """The start of some members or parameters. A heuristic may change the last two fields."""

    where: np.ndarray
    """`[members, params]`: which start now."""
    rms: np.ndarray
    """`[members, params]`, of the weights."""
    unit: np.ndarray
    """`[members]`: the typical RMS of a hidden matrix."""
    given: np.ndarray
    """`[params]`: whose starting rate the user chose."""
    budget: np.ndarray
    """`[members]`: the clock's `length`."""
    lr: np.ndarray
    """`[members]`: the global starting rate, unless the user chose one."""
    factors: np.ndarray
    """`[members, params]`: on the global rate."""


@dataclass
class Adjustment:
    """What a heuristic may change in the agent's choices. All but the first are `[members, params]`."""

    budget: np.ndarray
    """`[members]`: the clock's `length`, which is only to be read."""
    log_weight_decay: np.ndarray
    """The multiplier that the agent asked for."""
    highest_rate: np.ndarray
    log_multiplier: np.ndarray
    """Raises the rate, past `highest_rate` too."""
    highest_applied_rate: np.ndarray
    """A limit that the agent does not see either, and that leaves the other parameters' rates free."""


class Evidence(NamedTuple):
    """A window that has just ended."""

    rows: np.ndarray
    sums: np.ndarray
    """`[members, params, sums]`."""
    clock: Clock


class Heuristic:
    name: str
    """The key of its state in a checkpoint."""
    state: State = State(0)

    def start(self, start: Start) -> None:
        """Called as a run starts, and as parameters join it."""

    def adjust(self, adjustment: Adjustment) -> None:
        """Called whenever the hyperparameters are worked out. It changes no state."""

    def decide(self, evidence: Evidence) -> None:
        """Called at each decision, before the agent's moves are applied."""

    def readings(self, clock: Clock) -> dict[str, np.ndarray]:
        """`[members]` for each tracker that it serves."""
        return {}

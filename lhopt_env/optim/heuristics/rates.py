"""Four small priors on the rates and the weight decay."""

import math
from collections.abc import Sequence

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio
from lhopt_env.observers.sums import Sums
from lhopt_env.optim.heuristics.base import Adjustment, Evidence, Heuristic, Start
from lhopt_env.optim.heuristics.pretrained import Pretrained
from lhopt_env.optim.params import SMALLEST_TABLE, Param, membership, telling_sizes
from lhopt_env.policy.constants import HeuristicSettings


class EmbeddingBalance(Heuristic):
    """Starts a newly initialised embedding's rate higher by the root of its RMS over the hidden weights'."""

    name = "embedding_balance"

    def __init__(self, params: Sequence[Param], pretrained: Pretrained, constants: HeuristicSettings) -> None:
        self._tables, self._pretrained, self._constants = membership(params, "embedding"), pretrained, constants

    def start(self, start: Start) -> None:
        balance = np.sqrt(start.rms / start.unit[:, None]).clip(*self._constants.embedding_range)
        start.factors *= np.where(self._tables & ~self._pretrained.found[:, None], balance, 1)


class WeightDecayLimit(Heuristic):
    """Limits a raise of the weight decay, and discounts it in a long run, which gives it more steps to act in."""

    name = "weight_decay_limit"

    def __init__(self, most: float, constants: HeuristicSettings) -> None:
        self._log_most, self._constants = math.log(most), constants

    def adjust(self, adjustment: Adjustment) -> None:
        log, constants = adjustment.log_weight_decay, self._constants
        discount = constants.long_run_power * np.log(np.maximum(1, adjustment.budget / constants.long_run))
        adjustment.log_weight_decay = np.minimum(log, np.clip(log - discount[:, None], 0, self._log_most))


class ReliefState(State):
    unit: np.ndarray = entry()
    least_excess: np.ndarray = entry()
    log_excess: np.ndarray = entry("params")


class WeightDecayRelief(Heuristic):
    """Lowers the decay of a matrix that is far larger than the hidden weights were at the start.

    The decay has the unit of those starting weights. If they were near zero, it would hold every matrix near zero too.
    """

    name = "weight_decay_relief"
    state: ReliefState

    def __init__(self, params: Sequence[Param], members: int, most_growth: float) -> None:
        self._params, self._most_growth = params, most_growth
        self.state = ReliefState(members, params=len(params))

    def start(self, start: Start) -> None:
        sizes, whole = telling_sizes(self._params, start.rms), start.where.all(1)
        # Unlike the unit, which is a geometric mean, the RMS of all those weights together ignores a tiny matrix.
        together = np.sqrt((start.rms**2 * sizes).sum(1) / max(1, sizes.sum()))
        least = np.maximum(together, SMALLEST_TABLE * (sizes @ membership(self._params, "embedding") > 0))
        np.copyto(self.state.unit, start.unit, where=whole)
        np.copyto(self.state.least_excess, least / start.unit, where=whole)
        self._measure(start.rms, start.where)

    def decide(self, evidence: Evidence) -> None:
        sums = Sums(*evidence.sums.transpose(2, 0, 1))
        self._measure(np.sqrt(ratio(sums.ww, sums.size)), evidence.rows[:, None] & (sums.size > 0))

    def _measure(self, rms: np.ndarray, where: np.ndarray) -> None:
        excess = ratio(rms, self._most_growth * self.state.unit[:, None])
        np.copyto(
            self.state.log_excess, np.log(np.maximum(excess, self.state.least_excess[:, None]).clip(1)), where=where
        )

    def adjust(self, adjustment: Adjustment) -> None:
        adjustment.log_weight_decay = adjustment.log_weight_decay - self.state.log_excess


class DampingState(State):
    log_damping: np.ndarray = entry("params")


class DominantDamping(Heuristic):
    """Divides a hidden matrix's rate by the square of its excess in |g| |w| over all other matrices together.

    |g| |w| bounds what a relative change of a parameter does to the loss.
    """

    name = "dominant_damping"
    state: DampingState

    def __init__(self, params: Sequence[Param], members: int, constants: HeuristicSettings) -> None:
        self._matrices, self._hidden = ~membership(params, "vector"), membership(params, "hidden")
        self._constants, self.state = constants, DampingState(members, params=len(params))

    def decide(self, evidence: Evidence) -> None:
        sums = Sums(*evidence.sums.transpose(2, 0, 1))
        sensitivity = np.sqrt(sums.gg * sums.ww)
        others = (sensitivity * self._matrices).sum(1, keepdims=True) - sensitivity
        excess = ratio(sensitivity * self._hidden, self._constants.dominance * others)
        damping = np.clip(excess**2, 1, self._constants.most_damping)
        self.state.log_damping[evidence.rows] = np.log(damping)[evidence.rows]

    def adjust(self, adjustment: Adjustment) -> None:
        adjustment.log_damping += self.state.log_damping

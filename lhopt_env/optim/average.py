"""A running average of the weights, which stands in for the cool-down of a run that has not had one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import upload
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.params import Param

# The average is of about the last 1 / POWER of the run. More lags less, and removes less noise.
POWER = 12
# A long run adds only every so many updates: that is cheaper, and smaller shares would be lost to rounding.
DENSE_UPDATES = 500


class AverageState(State):
    count: np.ndarray = entry()
    """Updates since the average began."""
    added: np.ndarray = entry()
    """The count at which the weights were last added."""


class Average:
    """Update t counts in proportion to t^POWER (Shamir and Zhang 2013). A frozen parameter has no average."""

    def __init__(self, params: Sequence[Param], members: int, kept: bool) -> None:
        self._params, self.kept, self.state = params, kept, AverageState(members)
        self._share = 0.0

    def take_share(self) -> float:
        """How far a single member's average has moved towards the weights at this step."""
        share, self._share = self._share, 0.0
        return share

    @torch.no_grad()
    def add(self, due: np.ndarray) -> None:
        state = self.state
        state.count += due
        due = due & (state.count - state.added > state.count // DENSE_UPDATES)
        share = due * (1 - (state.added / np.maximum(state.count, 1)) ** (POWER + 1))
        if not np.count_nonzero(due):
            return
        state.added[due] = state.count[due]
        # A 16-bit parameter that has state has a master copy too.
        learning = [param for param in self._params if param.state and param.weight.element_size() > 2]
        averages, weights = list(map(_average_of, learning)), [param.weight for param in learning]
        if len(due) > 1:
            column = upload(share[:, None].astype(np.float32), self._params[0].weight.device)
            for average, weight in zip(averages, weights, strict=True):
                # What a diverged member left behind must not reach the next run.
                average.nan_to_num_(0, 0, 0).lerp_(weight, column.to(weight.dtype))
        elif averages:
            self._share = float(share[0])
            torch._foreach_lerp_(averages, weights, self._share)


def _average_of(param: Param) -> Tensor:
    weight, average = param.weight, param.state.get("average")
    if average is None or average.dtype != weight.dtype or average.device != weight.device:
        average = param.state["average"] = (weight.detach() if average is None else average).to(weight, copy=True)
    return average

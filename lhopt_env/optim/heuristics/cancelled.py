"""Keeps the agent from raising the rate of a bias that a batch norm takes away again.

Its gradient is rounding error, which in 16 bits is large enough to move it. Training does not notice, so nothing tells
the agent to stop, but the norm's running mean falls behind, and the model is wrong in evaluation mode.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import nn

from lhopt_env.optim.heuristics.base import Adjustment, Heuristic
from lhopt_env.optim.params import Param


class CancelledBiases(Heuristic):
    """It goes by the order in which layers were registered, which may not be that of the calls. So they still learn."""

    name = "cancelled_biases"

    def __init__(self, params: Sequence[Param], model: nn.Module) -> None:
        layers = [(path, module) for path, module in model.named_modules() if not any(True for _ in module.children())]
        biases = {f"{path}.bias" for (path, _), (_, after) in pairwise(layers) if hasattr(after, "running_mean")}
        self._cancelled = np.array([not biases.isdisjoint(param.names) for param in params])

    def adjust(self, adjustment: Adjustment) -> None:
        # A ceiling never overrules a starting rate, so this one is that rate.
        adjustment.highest_rate[:, self._cancelled] = 0

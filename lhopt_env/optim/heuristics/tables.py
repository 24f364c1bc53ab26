"""Keeps pretrained vectors under new layers near their start, where the rows that training never meets remain."""

from collections.abc import Sequence

import numpy as np

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.heuristics.base import Adjustment, Heuristic, Start
from lhopt_env.optim.heuristics.pretrained import CEILING, STARTS, TRAINED_STRUCTURE, Pretrained
from lhopt_env.optim.params import Param, membership

# Initialisers give a table unit variance or small values. An RMS between these is that of vectors that were loaded.
LOADED_RMS = (0.33, 0.8)


class TablesState(State):
    ceilings: np.ndarray = entry("params")
    """Zero for none."""


class PretrainedTables(Heuristic):
    name = "pretrained_tables"
    state: TablesState

    def __init__(self, params: Sequence[Param], members: int, pretrained: Pretrained) -> None:
        layers = membership(params, "hidden") | membership(params, "head")
        self._tables, self._widths = membership(params, "embedding") & layers.any(), [p.matrix[1] or 1 for p in params]
        self._pretrained, self.state = pretrained, TablesState(members, params=len(params))

    def start(self, start: Start) -> None:
        structures = self._pretrained.structures
        loaded = (structures > 0) & (start.rms > LOADED_RMS[0]) & (start.rms < LOADED_RMS[1])
        trained = (loaded | (structures > TRAINED_STRUCTURE)) & ~self._pretrained.found[:, None]
        ceilings = STARTS["embedding"][0] * CEILING * start.rms / np.sqrt(self._widths)
        np.copyto(self.state.ceilings, ceilings * (trained & self._tables & ~start.given), where=start.where)

    def adjust(self, adjustment: Adjustment) -> None:
        ceilings, log = self.state.ceilings, adjustment.log_weight_decay
        adjustment.highest_applied_rate = np.where(ceilings, ceilings, adjustment.highest_applied_rate)
        adjustment.log_weight_decay = np.where(ceilings, np.minimum(log, 0), log)

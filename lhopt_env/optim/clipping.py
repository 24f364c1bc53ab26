"""The factor on each gradient on its way to the rule: by default only outliers are cut, or else it is clipped."""

import math
from typing import Any

import numpy as np
import torch

from lhopt_env.devices import read, upload_as
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.elementwise import Elementwise
from lhopt_env.optim.outliers import LARGEST_NORM, Outliers
from lhopt_env.optim.params import Gradients
from lhopt_env.optim.settings import OptimSettings

# The weight of each update in the running gradient norm. More follows a change sooner, and clips a burst less.
NORM_MIX = 0.05
# Normalising brings a gradient up to this share of the running norm. More amplifies easy batches, less stalls longer.
SMALLEST_SHARE = 1 / 4
# The factor on a smaller gradient would overflow float32.
SMALLEST_NORM = 1e-36


class ClipperState(State):
    log_norm: np.ndarray = entry()
    """A running mean of the log of the clipped norm, before its bias correction."""
    correction: np.ndarray = entry()
    window_updates: np.ndarray = entry()
    window_clipped: np.ndarray = entry()


class Clipper:
    def __init__(self, members: int, settings: OptimSettings, shards: Shards | None) -> None:
        self._kind, self._shards, self.state = settings.clipping_kind, shards, ClipperState(members)
        self.outliers = Outliers(members, settings.ignores_scale)
        self.rescales = self._kind == "normalise" or (self._kind == "outliers" and settings.ignores_scale)
        """Whether the rule gets the gradient in another unit than its own."""

    @property
    def running_norm(self) -> np.ndarray:
        """`[members]`: the geometric mean of recent clipped norms, or 1 before the first."""
        return np.exp(self.state.log_norm / np.maximum(self.state.correction, 1e-30))

    @property
    def unit(self) -> np.ndarray:
        """`[members]`: the size of what the rule takes for a gradient of norm 1."""
        return self.running_norm if self._kind == "normalise" else self.outliers.unit

    def rules_units(self, on: Elementwise) -> tuple[Any, Any]:
        """As columns: the running norm as the rule sees it, and the `Outliers.unit`."""
        state = self.outliers.state
        unit = (unit := on.column(state.unit)) + (unit == 0)
        if self._kind == "outliers":
            return on.sqrt(on.column(state.mean_square)) + (on.column(state.count) == 0), unit
        return 1 if self._kind == "normalise" else on.column(self.running_norm), unit

    @property
    def clipped_share(self) -> np.ndarray:
        return ratio(self.state.window_clipped, self.state.window_updates)

    def clip(
        self, gradients: Gradients, scale: np.ndarray, norms: np.ndarray, due: np.ndarray, limits: np.ndarray
    ) -> tuple[Gradients, np.ndarray | float]:
        """Clips `scale * gradients`, whose norms are `norms`. Gives gradients, and factors on them.

        Those broadcast to `[members, params]`: a scope may have its own limit, though the norm is the whole gradient's.
        """
        if self._kind == "outliers":
            if len(norms) == 1 and norms.item() > SMALLEST_NORM:
                return gradients, self._cut_one(norms.item()) * scale.item()
            factors, clipped = self._cut_outliers(norms, due)
        elif self._kind == "normalise":
            factors, clipped = self._normalise(norms, due, limits)
        else:
            factors, clipped = self._clip_norm(norms, due, limits)
        if self._kind == "value":
            gradients, clipped = self._clip_values(gradients, scale, limits)
            scale = np.ones_like(scale)
        self.state.window_updates += due
        self.state.window_clipped += due & clipped
        return gradients, factors * scale[:, None]

    def _cut_one(self, norm: float) -> float:
        """`_cut_outliers` and the counts for a single member, in floats."""
        state, admitted = self.state, self.outliers.admit_one(norm)
        state.log_norm[0] += NORM_MIX * (math.log(admitted) - state.log_norm.item())
        state.correction[0] += NORM_MIX * (1 - state.correction.item())
        state.window_updates[0] += 1
        state.window_clipped[0] += norm > admitted
        return admitted / norm / (self.outliers.state.unit.item() or 1)

    def _cut_outliers(self, norms: np.ndarray, due: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, norms = due & (norms > 0), np.maximum(norms, SMALLEST_NORM)
        admitted = self.outliers.admit(norms, rows)
        self._follow(admitted, rows)
        factors = admitted / norms / self.outliers.unit * due
        return factors[:, None], admitted < norms

    def _normalise(self, norms: np.ndarray, due: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        norms = np.maximum(norms, SMALLEST_NORM)
        self._follow(norms, due)
        shares = (norms / self.running_norm)[:, None]
        factors = np.minimum(np.maximum(shares, SMALLEST_SHARE), limits) / norms[:, None]
        return factors, np.logical_or.reduce(shares > limits, 1)

    def _clip_norm(self, norms: np.ndarray, due: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._kind == "relative":
            largest = limits * np.where(self.state.correction, self.running_norm, np.inf)[:, None]
        else:
            largest = limits if self._kind == "norm" else limits * np.inf
        largest = np.minimum(largest, LARGEST_NORM)
        factors = largest / np.maximum(norms[:, None], largest)
        self._follow(np.maximum(norms * np.maximum.reduce(factors, 1), 1e-300), due & (norms > 0))
        return factors, np.minimum.reduce(factors, 1) < 1

    def _follow(self, norms: np.ndarray, rows: np.ndarray) -> None:
        state, mix = self.state, NORM_MIX * rows
        state.log_norm += mix * (np.log(norms) - state.log_norm)
        state.correction += mix * (1 - state.correction)

    def _clip_values(self, gradients: Gradients, scale: np.ndarray, limits: np.ndarray) -> tuple[Gradients, np.ndarray]:
        results, over = list(gradients), []
        tables: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                if (kind := (gradient.dtype, gradient.device)) not in tables:
                    tables[kind] = upload_as(np.column_stack([limits, scale]), gradient)
                limit, factor = tables[kind][:, index, None], tables[kind][:, -1:]
                mean = gradient.reshape(len(scale), gradient.numel() // len(scale)) * factor
                over.append((mean.abs() > limit).any(1))
                results[index] = mean.clamp_(-limit, limit).reshape(gradient.shape)
        clipped = np.any(read(over), axis=0)
        return results, clipped if self._shards is None else self._shards.ranks.sum(clipped) > 0

    def next_window(self, rows: np.ndarray) -> None:
        self.state.window_updates[rows] = self.state.window_clipped[rows] = 0

"""Runs the update rules: works out each update's coefficients, and hands them to the buckets."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.clipping import Clipper
from lhopt_env.optim.control.hyperparameters import Hyperparameters
from lhopt_env.optim.grouping import Grouping, is_small, kind_of
from lhopt_env.optim.params import Gradients, Param, trainable_size
from lhopt_env.optim.rules import rule_for
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Coefficients, Kernels, Rule
from lhopt_env.optim.settings import OptimSettings

SMALLEST_EPS = 1e-30
# Parameters that differ in one of these cannot share a bucket.
_SHARED = ("momentum", "adam-beta-two", "adam-eps", "grad-norm-clip")


class UpdaterState(State):
    count: np.ndarray = entry("params")
    correction: np.ndarray = entry("params")
    """1 - the product of all betas so far."""
    correction_two: np.ndarray = entry("params")
    next_refresh: np.ndarray = entry("params")
    history: np.ndarray = entry("params")
    """A label. Parameters that share it have so far had the same updates, with the same betas."""


class Updater:
    """A parameter joins a bucket with its first gradient, so a frozen one has no state."""

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings, kernels: Kernels) -> None:
        self._params, self._members, self._settings, self.kernels = params, members, settings, kernels
        self._weights, self._root_size = sum(param.size for param in params), trainable_size(params) ** 0.5
        self.state, self.is_small = UpdaterState(members, params=len(params)), is_small(params, members)
        self._ranks: Ranks | None = None
        self._choose_rules()

    def _choose_rules(self) -> None:
        self._whitened = [param.whitened for param in self._params]
        self.rules = [self.rule_of(param, param.whitened) for param in self._params]
        self._forget_buckets()

    def rule_of(self, param: Param, whitened: bool | None = None) -> Rule:
        """By default the one that follows from its shape."""
        return rule_for(param, self._settings, self._weights, whitened)

    def _forget_buckets(self) -> None:
        self._grouping: Any = None
        self.buckets: list[Bucket] = []
        self._layouts: list[Any] = []
        self.table = np.zeros((len(Coefficients._fields), self._members, len(self._params)))
        self._k = Coefficients(*self.table)

    def __getstate__(self) -> dict[str, Any]:
        # A copy builds its buckets again, since a pickle does not keep views.
        return vars(self) | {"_grouping": None, "buckets": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_buckets()

    def share_with(self, ranks: Ranks | None) -> None:
        """These ranks take the same steps, and divide the work on the matrices."""
        if ranks is not self._ranks:
            self._ranks = ranks
            self._forget_buckets()

    def plan(self, hyper: Hyperparameters) -> None:
        """Takes the hyperparameters of the window that begins."""
        self._values, self._next_refresh = hyper.values, 0.0
        self._planned = np.array([hyper.applied_rates, hyper.values["momentum"], hyper.values["adam-beta-two"]])
        if [param.whitened for param in self._params] != self._whitened:
            self._choose_rules()
        if self._split(*(hyper.values[name][0].tolist() for name in _SHARED)):
            self._layouts = []

    def update(
        self,
        gradients: Gradients,
        scale: np.ndarray,
        due: np.ndarray,
        schedule: np.ndarray,
        clipper: Clipper,
        steps: np.ndarray,
    ) -> None:
        """Updates the members `due`, from `scale` times the admitted gradients."""
        self._count(due, scale, schedule)
        self.complete_table(clipper)
        grouping, counts = self._grouping, self._k.count.T.tolist()
        refreshing = max(steps.tolist()) >= self._next_refresh
        for bucket in self.buckets:
            bucket.context.counts = counts[bucket.indices[0]]
            bucket.context.stale = self._take_stale(bucket, steps) if refreshing else None
        if refreshing:
            self._next_refresh = self.state.next_refresh[:, list(grouping.kinds)].min(initial=math.inf)
        grouping.hold_memory(True)
        for bucket in grouping.undivided:
            if any(bucket.context.counts):
                bucket.update(gradients, self.table)
        if grouping.division:
            grouping.division.update(gradients, self.table)
        grouping.hold_memory(False)

    def _count(self, due: np.ndarray, scale: np.ndarray, schedule: np.ndarray) -> None:
        """Counts an update of the members `due`, and enters it in the table of coefficients."""
        state, k, moving = self.state, self._k, due[:, None] * self._present
        state.count += moving
        np.multiply(state.count, moving, out=k.count)
        np.multiply(self._planned, moving, out=self.table[1:4])
        np.multiply(k.lr, schedule[:, None], out=k.lr)
        k.weight_decay[:], k.scale[:] = self._values["weight-decay"], scale
        state.correction += k.mix * (1 - state.correction)
        state.correction_two += k.mix_two * (1 - state.correction_two)

    def complete_table(self, clipper: Clipper) -> None:
        """Enters the coefficients that follow from the state."""
        state, k, rms = self.state, self._k, clipper.rules_norm()[:, None] / self._root_size
        # Before a parameter's first update its state is zero, and any divisor will do.
        correction, root = np.maximum(state.correction, 1e-4), np.sqrt(np.maximum(state.correction_two, 1e-8))
        np.divide(root, correction, out=k.adam_gain)
        unit = rms if self._settings.scale_free else 1 / clipper.outliers.unit[:, None]
        np.maximum(self._values["adam-eps"] * unit * root, SMALLEST_EPS, out=k.eps)
        if self._settings.rule == "sgd":
            np.divide(1, np.maximum(correction * rms, SMALLEST_EPS), out=k.sgd_gain)
        self._grouping.upload(self.table)

    def _take_stale(self, bucket: Bucket, steps: np.ndarray) -> np.ndarray | None:
        """The members whose preconditioners are due in this bucket."""
        state, own = self.state, bucket.indices
        due = (steps[:, None] >= state.next_refresh[:, own]) & (self._k.count[:, own] > 0)
        if not (stale := due.any(1, keepdims=True)).any():
            return None
        later = bucket.rule.next_refresh(steps[:, None], state.count[:, own])
        state.next_refresh[:, own] = np.where(stale, 1e18 if later is None else later, state.next_refresh[:, own])
        return None if later is None else stale[:, 0]

    def has_buckets(self) -> bool:
        """Drops them if someone has replaced a tensor of their state."""
        for bucket in self.buckets:
            if not bucket.is_in_use():
                self._forget_buckets()
        return bool(self.buckets)

    def admit(self, gradients: Gradients) -> Gradients:
        """Makes room for these gradients. Gives them back dense, unless their rule can use them sparse."""
        self.has_buckets()
        layouts = [None if gradient is None else (gradient.layout, gradient.dtype) for gradient in gradients]
        if layouts != self._layouts:
            self._regroup(gradients)
            self._layouts = layouts
        if not self._any_sparse:
            return gradients
        pairs = zip(self._params, gradients, strict=True)
        return [
            g if g is None or g.is_sparse == p.sparse else g.to_sparse(1) if p.sparse else g.to_dense()
            for p, g in pairs
        ]

    def _regroup(self, gradients: Gradients) -> None:
        """After the parameters that have a gradient, or their kinds, have changed."""
        params, state, present = self._params, self.state, [gradient is not None for gradient in gradients]
        self._present, self._any_sparse = np.array(present, dtype=float), self._note_sparse(gradients)
        # A parameter whose state was cleared begins again.
        begun, self._next_refresh = ["momentum" in p.state or "direction" in p.state for p in params], 0.0
        for array in (state.count, state.correction, state.correction_two, state.next_refresh):
            array *= begun
        self._split(present, *(array[0].tolist() for array in (state.count, state.correction, state.correction_two)))
        kinds, run = {}, (self._members, self.is_small, self._ranks is not None)
        for index, (param, rule) in enumerate(zip(params, self.rules, strict=True)):
            param.exact_decay = param.weight_decay is not None or self._settings.weight_decay is not None
            if present[index] or begun[index]:
                kinds[index] = kind_of(param, rule, *run, state.history.item(index))
        if self._grouping is None or kinds != self._grouping.kinds:
            self._forget_buckets()
            self._grouping = Grouping(params, self.rules, kinds, self._members, self.kernels, self._ranks)
            self.buckets = self._grouping.buckets

    def _split(self, *columns: Sequence[Hashable]) -> bool:
        """Parts the histories of parameters that differ in these. Returns whether there were any."""
        before, labels = self.state.history[0].tolist(), dict[Hashable, int]()
        self.state.history[:] = [labels.setdefault(key, len(labels)) for key in zip(before, *columns, strict=True)]
        return len(labels) > len(set(before))

    def _note_sparse(self, gradients: Gradients) -> bool:
        """Marks the tables whose rows can be updated alone. Returns whether any table or gradient is sparse."""
        found = False
        for param, rule, gradient in zip(self._params, self.rules, gradients, strict=True):
            param.sparse |= "previous" in param.state and param.state["previous"].is_sparse
            if gradient is not None and gradient.is_sparse:
                found, by_rows = True, gradient.sparse_dim() == 1 and self._settings.clipping_kind != "value"
                if by_rows and rule == Adam() and not param.sparse:
                    param.sparse = True
                    param.state.pop("previous", None)
            found |= param.sparse
        return found

    def momentum(self, bucket: Bucket) -> Tensor:
        """A sketch of the bucket's momentum, before its bias correction."""
        return bucket.sketch(bucket.state["momentum"])

    def continue_from(self, earlier: Any) -> None:
        """Takes over what an updater of fewer parameters keeps outside `state` and the parameters."""

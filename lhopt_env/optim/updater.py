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
from lhopt_env.optim.elementwise import ARRAYS, FLOATS, Elementwise
from lhopt_env.optim.grouping import Grouping, is_small, kind_of
from lhopt_env.optim.params import Gradients, Param, trainable_size
from lhopt_env.optim.rules import rule_for
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Coefficients, Kernels, Rule
from lhopt_env.optim.rules.shampoo import Shampoo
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
        self._k, self._is_complete = Coefficients(*self.table), False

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
        values, ones = hyper.values, np.ones(hyper.applied_rates.shape)
        first_four = (ones, hyper.applied_rates, values["momentum"], values["adam-beta-two"])
        self._values, self._next_refresh, self._is_complete = values, 0.0, False
        self._planned = np.array(
            Coefficients(*first_four, values["weight-decay"], ones, values["adam-eps"], ones, ones)
        )
        if [param.whitened for param in self._params] != self._whitened:
            self._choose_rules()
        if self._split(*(values[name][0].tolist() for name in _SHARED)):
            self._layouts = []

    def update(
        self,
        gradients: Gradients,
        scale: np.ndarray | float,
        due: np.ndarray,
        schedule: np.ndarray,
        clipper: Clipper,
        steps: np.ndarray,
    ) -> None:
        """Updates the members `due`, from `scale` times the admitted gradients."""
        if self._alike is None:
            self._count(due, scale, schedule)
            self._complete_table(clipper)
        else:
            self._count_alike(self._alike, scale, schedule.item(), clipper)
        grouping, counts, self._is_complete = self._grouping, self._k.count.T.tolist(), True
        for bucket in self.buckets:
            bucket.context.counts, bucket.context.stale = counts[bucket.indices[0]], None
        if max(steps.tolist()) >= self._next_refresh:
            self._mark_stale(steps[:, None])
        grouping.hold_memory(True)
        for bucket in grouping.undivided:
            if any(bucket.context.counts):
                bucket.update(gradients, self.table)
        if grouping.division:
            grouping.division.update(gradients, self.table)
        grouping.hold_memory(False)

    def _count(self, due: np.ndarray, scale: np.ndarray | float, schedule: np.ndarray) -> None:
        """Counts an update of the members `due`, and enters it in the table of coefficients."""
        state, k = self.state, self._k
        np.multiply(self._planned[:4], due[:, None] * self._present, out=self.table[:4])
        state.count += k.count
        np.multiply(k.count, state.count, out=k.count)
        np.multiply(k.lr, schedule[:, None], out=k.lr)
        k.weight_decay[:], k.scale[:] = self._values["weight-decay"], scale
        state.correction += k.mix * (1 - state.correction)
        state.correction_two += k.mix_two * (1 - state.correction_two)

    def _complete_table(self, clipper: Clipper) -> None:
        """Enters the coefficients that follow from the state."""
        state, k, units = self.state, self._k, clipper.rules_units(ARRAYS)
        k.adam_gain[:], unit, k.sgd_gain[:] = self._gains(ARRAYS, state.correction, state.correction_two, *units)
        np.maximum(self._values["adam-eps"] * unit, SMALLEST_EPS, out=k.eps)
        self._grouping.upload(self.table)

    def _gains(self, on: Elementwise, correction: Any, correction_two: Any, norm: Any, unit: Any) -> tuple[Any, ...]:
        """`adam_gain`, the factor on epsilon, and `sgd_gain`."""
        # Before a parameter's first update its state is zero, and any divisor will do.
        correction, root = on.maximum(correction, 1e-4), on.sqrt(on.maximum(correction_two, 1e-8))
        rms, is_sgd = norm / self._root_size, self._settings.rule == "sgd"
        sgd_gain = 1 / on.maximum(correction * rms, SMALLEST_EPS) if is_sgd else 0
        return root / correction, root * (rms if self._settings.scale_free else 1 / unit), sgd_gain

    def _count_alike(self, first: int, scale: np.ndarray | float, schedule: float, clipper: Clipper) -> None:
        """`_count` and `_complete_table` where every parameter has the history of the `first`, so that floats do."""
        if not self._is_complete:
            # The window's first update enters what holds until its end.
            self.table[:], self._planned_first = self._planned, Coefficients(*self._planned[:, 0, first].tolist())
        state, k, planned = self.state, self._k, self._planned_first
        count, one, two = state.count.item(first), state.correction.item(first), state.correction_two.item(first)
        count, one, two = count + 1, one + planned.mix * (1 - one), two + planned.mix_two * (1 - two)
        for array, value in ((state.count, count), (state.correction, one), (state.correction_two, two)):
            np.multiply(self._present, value, out=array)
        gain, unit, sgd_gain = self._gains(FLOATS, one, two, *clipper.rules_units(FLOATS))
        k.count[:], k.adam_gain[:], k.sgd_gain[:], k.scale[:] = state.count, gain, sgd_gain, scale
        k.eps.fill(max(planned.eps * unit, SMALLEST_EPS))
        np.multiply(self._planned[1], schedule, out=k.lr)

    def _mark_stale(self, steps: np.ndarray) -> None:
        """Tells each bucket the members whose preconditioners are due, after `[members, 1]` steps."""
        state, whitening = self.state, [(each, each.rule) for each in self.buckets if isinstance(each.rule, Shampoo)]
        due = (steps >= state.next_refresh) & (self._k.count > 0)
        for bucket, rule in whitening:
            if np.count_nonzero(stale := due.take(bucket.indices, 1).any(1)):
                later = rule.next_refresh(steps, state.count.take(bucket.indices, 1))
                state.next_refresh[np.ix_(stale, bucket.indices)], bucket.context.stale = later[stale], stale
        order = [index for bucket, _ in whitening for index in bucket.indices]
        self._next_refresh = state.next_refresh.take(order, 1).min(initial=math.inf)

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
            self._layouts, self._is_complete = layouts, False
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
        self._present, self._any_sparse = np.array([present], dtype=float), self._note_sparse(gradients)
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
        alike = self._members == 1 and any(present) and len({state.history.item(index) for index in kinds}) == 1
        self._alike = present.index(True) if alike else None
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

    def ready_for_sample(self, clipper: Clipper) -> None:
        """So that `table` gives each bucket its last direction, as it does after an update."""
        if not self._is_complete:
            self._complete_table(clipper)

    def momentum(self, bucket: Bucket) -> Tensor:
        """A sketch of the bucket's momentum, before its bias correction."""
        return bucket.sketch(bucket.state["momentum"])

    def continue_from(self, earlier: Any) -> None:
        """Takes over what an updater of fewer parameters keeps outside `state` and the parameters."""

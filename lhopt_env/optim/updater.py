"""Runs the update rules: works out their coefficients, takes their directions and applies them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import upload_as
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.buckets import Bucket, decay_masked, group
from lhopt_env.optim.clipping import Clipper
from lhopt_env.optim.distributed.division import Division, divide
from lhopt_env.optim.params import Gradients, Param, trainable_size
from lhopt_env.optim.rules import rule_for
from lhopt_env.optim.rules.adam import Adam, fused_update
from lhopt_env.optim.rules.base import Coefficients, Kernels, Rule
from lhopt_env.optim.settings import OptimSettings

SMALLEST_EPS = 1e-30
# One call of the fused kernel has one rate. More tensors than these with rates of their own are quicker as a stack,
# unless each is so large that its call costs less than the stack's further passes over it.
MOST_FUSED_CALLS, LARGE_TENSOR = 4, 2**15


class UpdaterState(State):
    count: np.ndarray = entry("params")
    correction: np.ndarray = entry("params")
    """1 - the product of all betas so far."""
    correction_two: np.ndarray = entry("params")
    next_refresh: np.ndarray = entry("params")
    reached: np.ndarray = entry("params")
    """Whether every weight is known to have had a gradient."""


class Updater:
    """A parameter joins a bucket with its first gradient, so a frozen one has no state."""

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings, kernels: Kernels) -> None:
        self._params, self._members, self._settings, self.kernels = params, members, settings, kernels
        self.rules = self._choose_rules()
        self._root_size = trainable_size(params) ** 0.5
        self.state = UpdaterState(members, params=len(params))
        self.buckets: list[Bucket] = []
        self.unread: dict[tuple[int, ...], Tensor] = {}
        """What `check_reached` has found. It waits on the device for the next step's transfer."""
        self._columns: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._layouts: list[Any] = []
        self._ranks: Ranks | None = None
        self._division: Division | None = None

    def share_with(self, ranks: Ranks | None) -> None:
        """Before the first update: these ranks take the same steps, and divide the work on the matrices."""
        self._ranks = ranks

    def _choose_rules(self) -> list[Rule]:
        weights = sum(param.size for param in self._params)
        return [rule_for(param, self._settings, weights) for param in self._params]

    def __getstate__(self) -> dict[str, Any]:
        # A copy stacks its parameters' state again, since a pickle does not keep views.
        return vars(self) | {"buckets": [], "_columns": {}, "_layouts": [], "_division": None}

    def admit(self, gradients: Gradients) -> Gradients:
        """Makes room for these gradients. Gives them back dense, unless their rule can use them sparse."""
        layouts = [None if gradient is None else (gradient.layout, gradient.dtype) for gradient in gradients]
        if not all(bucket.is_in_use() for bucket in self.buckets):
            self.buckets, self._layouts = [], []
        if layouts != self._layouts:
            self._layouts, self._present = layouts, np.array([layout is not None for layout in layouts], dtype=float)
            self._regroup(gradients)
        if not self._any_sparse:
            return gradients
        pairs = zip(self._params, gradients, strict=True)
        return [
            g if g is None or g.is_sparse == p.sparse else g.to_sparse(1) if p.sparse else g.to_dense()
            for p, g in pairs
        ]

    def _regroup(self, gradients: Gradients) -> None:
        params, members, changed = self._params, self._members, not self.buckets
        for param, rule, gradient in zip(params, self.rules, gradients, strict=True):
            param.sparse |= "previous" in param.state and param.state["previous"].is_sparse
            if gradient is not None:
                by_rows = gradient.is_sparse and gradient.sparse_dim() == 1
                if by_rows and not param.sparse and rule == Adam() and self._settings.clipping_kind != "value":
                    param.sparse = changed = True
                    if not param.state.get("previous", gradient).is_sparse:
                        del param.state["previous"]
                kept = param.state.get("direction", param.state.get("momentum"))
                changed |= kept is None or kept.dtype != gradient.dtype
        self._any_sparse = any(
            p.sparse or (g is not None and g.is_sparse) for p, g in zip(params, gradients, strict=True)
        )
        if not changed:
            return
        chosen = [
            i for i, p in enumerate(params) if gradients[i] is not None or {"momentum", "direction"} & set(p.state)
        ]
        # A parameter whose state was cleared begins again.
        for array in vars(self.state).values():
            array[:, [not {"momentum", "direction"} & set(param.state) for param in params]] = 0
        self._masks_are_for = b""
        groups = group(params, self.rules, chosen, members)
        order = np.array([index for indices in groups for index in indices], dtype=int)
        self._rows = (order[:, None] + len(params) * np.arange(members)).ravel()
        self.buckets, self._columns, self._spans, first = [], {}, [], 0
        for indices in groups:
            weight, span = params[indices[0]].weight, slice(first, first := first + len(indices) * members)
            if (kind := (weight.dtype, weight.device)) not in self._columns:
                self._columns[kind] = weight.new_zeros(len(Coefficients._fields), len(chosen) * members, 1)
            k = Coefficients(*self._columns[kind][:, span])
            self.buckets.append(Bucket(self.rules[indices[0]], params, indices, members, k, self.kernels))
            self._spans.append(span)
        self._division = divide(self.buckets, self._ranks, any(param.shard for param in params))

    def set_coefficients(
        self, values: dict[str, np.ndarray], clipper: Clipper, lr: np.ndarray, mixes: Any, scale: np.ndarray
    ) -> np.ndarray:
        """Gives each bucket its coefficients. Returns them as `[coefficients, rows]`."""
        state, rms = self.state, clipper.rules_norm()[:, None] / self._root_size
        eps = values["adam-eps"] * (rms if self._settings.scale_free else 1 / clipper.outliers.unit[:, None])
        # Before a parameter's first update its state is zero, and any divisor will do.
        correction, root = np.maximum(state.correction, 1e-4), np.sqrt(np.maximum(state.correction_two, 1e-8))
        decay = values["weight-decay"]
        k = Coefficients(
            lr=lr,
            weight_decay=decay,
            shrink=1 - lr * decay,
            mix=mixes[0],
            mix_two=mixes[1],
            adam_gain=root / correction,
            eps=np.maximum(eps * root, SMALLEST_EPS),
            sgd_gain=1 / np.maximum(correction * rms, SMALLEST_EPS),
            scale=scale,
        )
        table = self._by_row(np.array(k))
        for columns in self._columns.values():
            if columns.is_cpu:
                columns.numpy()[..., 0] = table
            else:
                columns.copy_(upload_as(table[..., None], columns))
        return table

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        """`[..., members, params]` to `[..., rows]`, in the order of the buckets."""
        return values.reshape(*values.shape[:-2], -1).take(self._rows, -1)

    def update(
        self,
        gradients: Gradients,
        scale: np.ndarray,
        due: np.ndarray,
        rates: np.ndarray,
        values: dict[str, np.ndarray],
        clipper: Clipper,
        steps: np.ndarray,
    ) -> None:
        """Updates the members `due`, from `[members, params]` `scale` times the admitted gradients, at `rates`."""
        state, moving = self.state, due[:, None] * self._present
        mixes = values["momentum"] * moving, values["adam-beta-two"] * moving
        state.count += moving
        state.correction += mixes[0] * (1 - state.correction)
        state.correction_two += mixes[1] * (1 - state.correction_two)
        table = self.set_coefficients(values, clipper, rates * moving, mixes, scale)
        counts = self._by_row(state.count * moving).tolist()
        stale = np.logical_and(moving, steps[:, None] >= state.next_refresh)
        any_stale = np.count_nonzero(stale)
        if (reached := state.reached.tobytes()) != self._masks_are_for:
            self._masks_are_for = reached
            for bucket in self.buckets:
                bucket.masked = bucket.may_move_idle_weights and not state.reached[:, bucket.indices].all()
        fused: dict[Any, list[Any]] = {}
        shared, decaying = {}, list[tuple[Param, int]]()
        for bucket, span in zip(self.buckets, self._spans, strict=True):
            own, context = bucket.own(gradients), bucket.context
            context.counts = counts[span]
            if not any(context.counts):
                continue
            context.stale = self._take_stale(bucket, stale, steps) if any_stale else None
            if self._division is not None and bucket in self._division.buckets:
                shared[bucket] = table[:, span]
            elif bucket.params[0].sparse:
                bucket.update_rows(own[0])  # type: ignore[arg-type]
            elif self._members == 1 and _can_fuse(bucket, table[0, span]):
                _fuse(bucket, own, table[:, span], fused)
                if bucket.masked:
                    decaying += zip(bucket.params, range(span.start, span.stop), strict=True)
            else:
                bucket.apply(bucket.direction(own), table[:, span])
        for bucket, direction in self._division.directions(gradients) if self._division else ():
            bucket.apply(direction, shared[bucket])
        if fused:
            fused_update(fused)
        if decaying:
            params, rows = zip(*decaying, strict=True)
            decay_masked(params, table.take(rows, 1))

    def check_reached(self) -> None:
        """Looks for parameters that need no mask any more. Those of a sharded model would need all ranks to agree."""
        known = self.state.reached.min(0)
        buckets = [b for b in self.buckets if b.may_move_idle_weights and not known[b.indices].all() and b.is_in_use()]
        if not any(param.shard for param in self._params):
            self.unread = {tuple(bucket.indices): bucket.state["momentum"].all(1) for bucket in buckets}

    def take_reached(self, found: Sequence[np.ndarray]) -> None:
        """The values of `unread`."""
        for indices, reached in zip(self.unread, found, strict=True):
            self.state.reached[:, indices] = reached.reshape(-1, self._members).T
        self.unread = {}

    def _take_stale(self, bucket: Bucket, stale: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
        """The bucket's rows whose preconditioners are due."""
        state, own = self.state, bucket.indices
        if not (stale := stale[:, own]).any():
            return None
        later = bucket.rule.next_refresh(steps[:, None], state.count[:, own])
        state.next_refresh[:, own] = np.where(stale, 1e18 if later is None else later, state.next_refresh[:, own])
        return None if later is None else stale.T.ravel()

    def continue_from(self, earlier: Any) -> None:
        """Takes over what an updater of fewer parameters keeps outside `state` and the parameters."""

    def momentum(self, bucket: Bucket) -> Tensor:
        """A sketch of the bucket's momentum, before its bias correction."""
        return bucket.sketch(bucket.state["momentum"])


def _can_fuse(bucket: Bucket, rates: np.ndarray) -> bool:
    """Adam's fused kernel walks its tensors' memory in step."""
    first = bucket.params[0].weight
    if type(bucket.rule) is not Adam or not (first.is_cpu or first.is_cuda):
        return False
    pays = len(rates) <= MOST_FUSED_CALLS or first.numel() >= LARGE_TENSOR or len({*rates.tolist()}) <= MOST_FUSED_CALLS
    return pays and all(param.weight.is_contiguous() for param in bucket.params)


def _fuse(bucket: Bucket, gradients: Gradients, table: np.ndarray, fused: dict[Any, list[Any]]) -> None:
    """Leaves a bucket to the fused kernel, which cannot mask its decay."""
    kind = bucket.params[0].weight.dtype, bucket.params[0].weight.device
    for param, gradient, (lr, decay, shrink, *others) in zip(bucket.params, gradients, table.T.tolist(), strict=True):
        if gradient is not None:
            # Where the weights shrink afterwards, the update shrinks with them.
            k = (lr / (shrink or 1), 0, 1, *others) if bucket.masked else (lr, decay, shrink, *others)
            tensors = (param.weight, gradient.contiguous(), param.state["momentum"], param.state["variance"])
            fused.setdefault((k, kind), []).append(tensors)

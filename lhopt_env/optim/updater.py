"""Turns valid gradients into changes of the weights: accumulation, clipping, then the rule."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from lhopt_env.backends.c.compiler import PLAIN, Compiler
from lhopt_env.devices import upload
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import Shards
from lhopt_env.optim.hyperparameters import Hyperparameters
from lhopt_env.optim.ledger import Ledger, every, some
from lhopt_env.optim.params import Param
from lhopt_env.optim.resident import Resident, as_array, as_tensor, fetch, possibly
from lhopt_env.optim.rules import RULES, Adam
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.sharding import across_shards
from lhopt_env.optim.transform import Coefficients, Stack

Gradients = Sequence[Tensor | None]

# The weight of each update in the running gradient norm. More follows a change sooner, and clips a burst less.
NORM_MIX = 0.05
# The square of a larger gradient would overflow float32, and Adam would never recover.
LARGEST_NORM = 1e18
SMALLEST_EPS = 1e-30


def _row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1)


def gradient_norms(gradients: Gradients, members: int, compiler: Compiler = PLAIN) -> np.ndarray:
    """`[members]`: the norm of the whole gradient. It is finite exactly where every value is."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return np.zeros(members)
    if members == 1:
        norms = np.array([math.hypot(*torch.stack(torch._foreach_norm(present)).tolist())])
        if 1e-15 <= norms[0] < math.inf:
            return norms
    else:
        parts = torch.stack([compiler.along_rows(_row_norms, gradient) for gradient in present], dim=1)
        norms = np.sqrt(np.square(parts.to("cpu", torch.float64).numpy()).sum(1))
    # Squares of finite values overflow above 1e19 and vanish below 1e-19.
    doubtful = np.flatnonzero(~(norms < np.inf) | (norms < 1e-15))
    if len(doubtful):
        index = upload(doubtful, present[0].device)
        rows = present if members == 1 else [gradient.index_select(0, index) for gradient in present]
        norms[doubtful] = _precise_norms([each.reshape(len(doubtful), -1) for each in rows]).cpu().numpy()
    return norms


def _precise_norms(gradients: Gradients) -> Tensor:
    parts = [torch.linalg.vector_norm(each, dim=1, dtype=torch.float64) for each in gradients if each is not None]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def zero_rows(tensors: Gradients, rows: np.ndarray) -> None:
    """Clears some members of each `[members, weights]`."""
    present = [tensor for tensor in tensors if tensor is not None]
    if isinstance(rows, Resident):
        for tensor in present:
            tensor.masked_fill_(rows.tensor[:, None], 0)
    elif present:
        index = upload(np.flatnonzero(rows), present[0].device)
        for tensor in present:
            tensor.index_fill_(0, index, 0)


class Updater:
    def __init__(
        self, params: Sequence[Param], members: int, settings: OptimSettings, hyper: Hyperparameters, compiler: Compiler
    ) -> None:
        self.compiler = compiler
        self._params, self._members, self._settings, self._hyper = params, members, settings, hyper
        weights = sum(param.size for param in params)
        self.transforms = [
            across_shards(RULES[settings.rule](param, settings.scale_free, weights), param) for param in params
        ]
        self._refreshing = next((each.refreshing for each in self.transforms if each.refreshing), None)
        shards = [param.shard for param in params]
        self.shards = Shards(shards, Ranks(None, params[0].weight.device)) if any(shards) else None
        self.apart: Ranks | None = None
        """The ranks over which the accumulated gradients have yet to be averaged."""
        self._root_size = max(1, sum(param.size for param in params if param.trainable)) ** 0.5
        self._dtype = getattr(torch, settings.muon_dtype) if settings.muon_dtype else None
        each = (len(params),)
        self.book = Ledger(
            members,
            pending=(),
            log_norm=(),
            norm_weight=(),
            refreshed=(),
            fresh_until=(),
            count=each,
            correction=each,
            correction_two=each,
        )
        if members > 1:
            # Making these views anew would take longer than a small stack's update.
            self._columns = params[0].weight.new_empty(len(params), len(Coefficients._fields), members, 1)
            self._coefficients = [Coefficients(*columns) for columns in self._columns]

    @property
    def resident(self) -> bool:
        """Whether the books are on the device."""
        return isinstance(self.book.log_norm, Resident)

    @property
    def running_norm(self) -> np.ndarray:
        """`[members]`: the geometric mean of recent clipped norms, or 1 before the first."""
        return np.exp(self.book.log_norm / np.maximum(self.book.norm_weight, 1e-30))

    def norms(self, gradients: Gradients) -> np.ndarray:
        """`gradient_norms`, over all ranks where the parameters are sharded."""
        if self.resident:
            # No square overflows in float64, so there is nothing to look at and do again.
            return as_array(_precise_norms(gradients), resident=True)
        if self.shards is None:
            return gradient_norms(gradients, self._members, self.compiler)
        shares, squares = self.shards.shares, np.zeros(1)
        for share in np.unique(shares):
            squares += share * gradient_norms(list(compress(gradients, shares == share)), 1) ** 2
        return np.sqrt(self.shards.ranks.sum(squares))

    def settle(self) -> None:
        """Averages what the ranks have accumulated apart."""
        if self.apart is not None:
            self.apart.average(param.state.get("accumulated") for param in self._params)
            self.apart = None

    def accumulate(self, gradients: Gradients, valid: np.ndarray) -> None:
        """Adds gradients whose invalid rows are zero."""
        self.book.pending += valid
        for param, gradient in zip(self._params, gradients, strict=True):
            if gradient is not None and "accumulated" in param.state:
                param.state["accumulated"].add_(gradient)
            elif gradient is not None:
                param.state["accumulated"] = gradient.clone()

    def apply_accumulated(self, due: np.ndarray, schedule: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """`apply` of the mean of what the members `due` have accumulated."""
        self.settle()
        sums = [param.state.get("accumulated") for param in self._params]
        counts = np.maximum(self.book.pending, 1)
        clipped = self.apply(sums, self.norms(sums) / counts, due, schedule, steps, 1 / counts)
        np.copyto(self.book.pending, 0, where=due)
        if some(self.book.pending):
            zero_rows(sums, due)
        else:
            for param in self._params:
                param.state.pop("accumulated", None)
        return clipped

    def apply(
        self,
        gradients: Gradients,
        norms: np.ndarray,
        due: np.ndarray,
        schedule: np.ndarray,
        steps: np.ndarray,
        scale: np.ndarray,
    ) -> np.ndarray:
        """Updates the members `due` from `scale * gradients`, whose norms are `norms`. Returns who was clipped."""
        book, values, column = self.book, self._hyper.values, due[:, None]
        factors = self._clip_factors(norms)
        clipped = due & (factors.min(1) < 1)
        if self._settings.clipping == "value":
            gradients, clipped = self._clip_values(gradients, scale)
            clipped, scale = clipped & due, np.ones(self._members)
        mix = NORM_MIX * (due & (norms > 0))
        book.log_norm += mix * (np.log(np.maximum(norms * factors.max(1), 1e-300)) - book.log_norm)
        book.norm_weight += mix * (1 - book.norm_weight)

        moving = column & [gradient is not None for gradient in gradients]
        mix, mix_two = values["momentum"] * moving, values["adam-beta-two"] * moving
        book.count += moving
        book.correction += mix * (1 - book.correction)
        book.correction_two += mix_two * (1 - book.correction_two)
        rates = self._hyper.damped_rates * (schedule[:, None] * column)
        table = self._table(rates, mix, mix_two, factors * scale[:, None])
        rows = None if every(due) else self._indices(due)
        stack = Stack(self._members, rows, self._dtype, self._stale(due, steps), self.compiler)
        fused: dict[tuple[Coefficients, torch.dtype, torch.device], tuple[list[Param], list[Tensor]]] = {}
        for param, transform, gradient, k in zip(self._params, self.transforms, gradients, table, strict=True):
            if gradient is None:
                continue
            if transform.buffers[0] not in param.state:
                param.state.update({name: torch.zeros_like(param.weight) for name in transform.buffers})
            if type(transform) is Adam and self._members == 1 and _fusable(param, gradient, k.scale):
                batch = fused.setdefault((k, gradient.dtype, gradient.device), ([], []))
                batch[0].append(param)
                batch[1].append(gradient)
            else:
                transform.update(param, gradient, k, stack)
        for (k, _, _), (params, batch_gradients) in fused.items():
            Adam.update_fused(params, batch_gradients, k)
        return clipped

    def _stale(self, due: np.ndarray, steps: np.ndarray) -> Tensor | None:
        """Whose preconditioners are due."""
        if self._refreshing is None:
            return None
        book, (spacing, first) = self.book, self._refreshing
        if not some(due & (steps >= book.fresh_until)):
            return None
        # On a device this is the one read inside a window. Refreshing all members at every step would cost far more.
        due, updates = fetch(due, book.count.max(1))
        period = steps // spacing
        stale = due & ((period > book.refreshed) | (updates <= first))
        book.refreshed[due] = period[due]
        book.fresh_until[due] = ((period + 1) * spacing * (updates >= first))[due]
        return self._indices(stale) if some(stale) else None

    def _indices(self, rows: np.ndarray) -> Tensor:
        return upload(np.flatnonzero(possibly(rows)), self._params[0].weight.device)

    def last_coefficients(self) -> list[Coefficients]:
        """For each param, what turns its state into m and u."""
        values = self._hyper.values
        return self._table(values["lr"], values["momentum"], values["adam-beta-two"], values["lr"])

    def _table(self, lr: np.ndarray, mix: np.ndarray, mix_two: np.ndarray, factors: np.ndarray) -> list[Coefficients]:
        """For each param. A stack's are overwritten by the next call."""
        book, values = self.book, self._hyper.values
        rms = self.running_norm[:, None] / self._root_size
        eps = values["adam-eps"] * rms if self._settings.scale_free else values["adam-eps"]
        # Before a param's first update its state is zero, and any divisor will do.
        correction, root = np.maximum(book.correction, 1e-4), np.sqrt(np.maximum(book.correction_two, 1e-8))
        decay, gain = values["weight-decay"], root / correction
        eps = np.maximum(eps * root, SMALLEST_EPS)
        sgd_gain = 1 / np.maximum(correction * rms, SMALLEST_EPS)
        count = np.maximum(book.count, 1)
        table = [lr, decay, 1 - lr * decay, mix, mix_two, gain, lr * gain, eps, sgd_gain, count, factors]
        if self._members == 1:
            return [Coefficients(*numbers) for numbers in np.array(table)[:, 0].T.tolist()]
        self._columns.copy_(as_tensor(np.stack(table), self._columns.device).permute(2, 0, 1)[..., None])
        return self._coefficients

    def _clip_factors(self, norms: np.ndarray) -> np.ndarray:
        """`[members, params]`. A scope may have a limit of its own, but the norm is always the whole gradient's."""
        limits = self._hyper.values["grad-norm-clip"]
        if self._settings.clipping == "relative":
            limits = limits * np.where(self.book.norm_weight > 0, self.running_norm, np.inf)[:, None]
        elif self._settings.clipping != "norm":
            limits = limits * np.inf
        limits = np.minimum(limits, LARGEST_NORM)
        return limits / np.maximum(norms[:, None], limits)

    def _clip_values(self, gradients: Gradients, scale: np.ndarray) -> tuple[Gradients, np.ndarray]:
        limits = self._hyper.values["grad-norm-clip"]
        results: list[Tensor | None] = []
        clipped = np.zeros(self._members, dtype=bool)
        for index, gradient in enumerate(gradients):
            if gradient is None:
                results.append(None)
                continue
            limit, factor = (
                as_tensor(v[:, None], gradient.device).to(gradient.dtype) for v in (limits[:, index], scale)
            )
            mean = gradient.reshape(self._members, -1) * factor
            clipped = clipped | as_array((mean.abs() > limit).any(1), self.resident)
            results.append(mean.clamp_(-limit, limit).reshape(gradient.shape))
        return results, clipped if self.shards is None else self.shards.ranks.sum(clipped) > 0


def _fusable(param: Param, gradient: Tensor, factor: float) -> bool:
    """The fused kernel walks its tensors' memory in step, and takes the gradient's divisor in float32."""
    same_layout = gradient.stride() == param.weight.stride() == param.state["momentum"].stride()
    return same_layout and factor > 1e-30 and (gradient.is_cpu or gradient.is_cuda)

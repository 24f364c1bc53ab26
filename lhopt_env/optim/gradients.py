"""What happens to a gradient before its rule sees it: its norm is taken, and it is accumulated."""

import math
from collections.abc import Sequence
from itertools import chain, compress

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import by_device, read, upload
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.base import PLAIN, Kernels


def _row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1)


def gradient_norms(
    gradients: Gradients, members: int = 1, kernels: Kernels = PLAIN, also: Sequence[Tensor] = ()
) -> tuple[np.ndarray, list[np.ndarray]]:
    """`[members]`: the norm of the whole gradient, which is finite exactly where every value is.

    The tensors `also` come to the host in the same transfer, so that a device is waited for once.
    """
    present = [g.values() if g.is_sparse else g for g in gradients if g is not None]
    if not present:
        return np.zeros(members), read(also)
    if members == 1:
        found = read([*also, *(torch.stack(torch._foreach_norm(each)) for each in by_device(present))])
        others, norms = (
            found[: len(also)],
            np.array([math.hypot(*chain.from_iterable(map(np.ndarray.tolist, found[len(also) :])))]),
        )
        if 1e-15 <= norms[0] < math.inf:
            return norms, others
    else:
        parts, *others = read([torch.stack([kernels.along_rows(_row_norms, g) for g in present]), *also])
        norms = np.sqrt(np.square(parts, dtype=float).reshape(-1, members).sum(0))
    # Squares of finite values overflow above 1e19 and vanish below 1e-19, unless the values are scaled first.
    if len(doubtful := np.flatnonzero(~(norms < np.inf) | (norms < 1e-15))):
        rows = [g.reshape(members, -1).index_select(0, upload(doubtful, g.device)) for g in present if g.numel()]
        largest = [g.abs().amax(1).clamp_(min=torch.finfo(g.dtype).tiny) for g in rows]
        relative = [_row_norms(g / unit[:, None]) for g, unit in zip(rows, largest, strict=True)]
        if rows:
            units, scaled = np.array(read([*largest, *relative]), dtype=float).reshape(2, len(rows), -1)
            norms[doubtful] = np.hypot.reduce(units * scaled, axis=0)
    return norms, others


def sharded_norms(
    gradients: Gradients, shards: Shards, also: Sequence[Tensor] = ()
) -> tuple[np.ndarray, list[np.ndarray]]:
    """`gradient_norms` over all ranks. The squares are added up on the device, so that it is still waited for once."""
    parts = {share: list(compress(gradients, shards.shares == share)) for share in np.unique(shards.shares).tolist()}
    square = torch.zeros((), dtype=shards.dtype, device=shards.ranks.device)
    for share, part in parts.items():
        if present := [g for g in part if g is not None]:
            square += torch.stack(torch._foreach_norm(present)).square().sum().to(square) * share
    total, *others = read([shards.ranks.add(square), *also])
    if not 1e-30 <= total[0] < math.inf:
        total = shards.ranks.sum(np.sum([share * gradient_norms(part)[0] ** 2 for share, part in parts.items()], 0))
    return np.sqrt(total, dtype=float), others


def zero_rows(tensors: Gradients, rows: np.ndarray) -> None:
    """Clears some members of each `[members, weights]`."""
    if present := [tensor for tensor in tensors if tensor is not None]:
        index = upload(np.flatnonzero(rows), present[0].device)
        for tensor in present:
            tensor.index_fill_(0, index, 0)


class AccumulatorState(State):
    pending: np.ndarray = entry()


class Accumulator:
    """Holds a sum of gradients in each parameter's state, and only while some member has one pending."""

    def __init__(self, params: Sequence[Param], members: int) -> None:
        self._params, self.state = params, AccumulatorState(members)
        self.unreduced: Ranks | None = None
        """The ranks over which the sums have yet to be averaged."""

    def add(self, gradients: Gradients, valid: np.ndarray) -> None:
        """Adds gradients whose invalid rows are zero."""
        self.state.pending += valid
        pairs = [(param.state, g) for param, g in zip(self._params, gradients, strict=True) if g is not None]
        if later := [(state["accumulated"], g) for state, g in pairs if "accumulated" in state]:
            torch._foreach_add_(*zip(*later, strict=True))
        if first := [(state, g) for state, g in pairs if "accumulated" not in state]:
            for (state, _), copy in zip(first, torch._foreach_mul([g for _, g in first], 1), strict=True):
                state["accumulated"] = copy

    def leave_unreduced(self, ranks: Ranks) -> None:
        self.unreduced = ranks

    def reduce(self) -> None:
        if self.unreduced is not None:
            self.unreduced.average(param.state.get("accumulated") for param in self._params)
            self.unreduced = None

    def sums(self) -> tuple[Gradients, np.ndarray]:
        """The sums, and the `[members]` factors that make them means."""
        self.reduce()
        sums = (param.state.get("accumulated") for param in self._params)
        return [g.coalesce() if g is not None and g.is_sparse else g for g in sums], 1 / np.maximum(
            self.state.pending, 1
        )

    def clear(self, rows: np.ndarray) -> None:
        self.state.pending[rows] = 0
        if self.state.pending.any():
            zero_rows([param.state.get("accumulated") for param in self._params], rows)
        else:
            for param in self._params:
                param.state.pop("accumulated", None)

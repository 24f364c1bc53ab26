"""A bucket whose update, and each of its measurements, is one call of compiled code."""

from array import array
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.moves import move_products
from lhopt_env.observers.sums import dot_products
from lhopt_env.optim.buckets import Bucket, Momentum
from lhopt_env.optim.native.library import address, are_floats, library, pointers
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Rule
from lhopt_env.optim.rules.shampoo import GRAM_MEMORY, Shampoo, gram_mix, refresh_roots
from lhopt_env.optim.rules.sides import LARGEST_BLOCK, damping

_STATE = ("momentum", "variance", "direction", "usual_norm", "previous", "start", "move")


class NativeBucket(Bucket):
    """Its state is a `Bucket`'s, so any step that C cannot take is left to that."""

    @staticmethod
    def takes(param: Param, rule: Rule) -> bool:
        known = rule == Adam() or (isinstance(rule, Shampoo) and rule.cadence == 1)
        return known and param.matrices == param.stride == 1 and are_floats([param.weight]) and library() is not None

    @property
    def room(self) -> int:
        return max(super().room, 3 * max(param.size for param in self.params) + 4 * LARGEST_BLOCK**2)

    def work_in(self, workspace: Tensor) -> None:
        super().work_in(workspace)
        self._sizes = array("q", (param.size for param in self.params))
        self._structs = array("q", chain(*map(self._as_struct, self.indices, self.params, self.rules)))
        self._own = address(self._structs), len(self.params), workspace.data_ptr()
        self._results = np.zeros(len(self.params) * len(dot_products.pairs), np.float32)
        self._results_at, self._table = self._results.ctypes.data, (np.zeros(0), 0, 0)

    def _as_struct(self, index: int, param: Param, rule: Rule) -> list[int]:
        """The fields of `Param` in update.c."""
        at = {name: param.state[name].data_ptr() for name in self.state}
        fields = [index, param.size, *(at.get(name, 0) for name in _STATE)]
        if not isinstance(rule, Shampoo):
            return fields + [0] * 10
        for name, side in (("left", rule.left), ("right", rule.right)):
            fields += [side.length, side.blocks, side.size, at[f"{name}_gram"], at[f"{name}_root"]]
        return fields

    def _pointers(self, gradients: Gradients | None = None) -> "array[int] | None":
        """To the weights, and then to the gradients. `None` if C cannot read one."""
        tensors, sizes = [param.weight for param in self.params], self._sizes
        if gradients is not None:
            tensors, sizes = tensors + [gradients[index] for index in self.indices], 2 * sizes  # type: ignore[misc]
        found = pointers(tensors)
        return found if found and array("q", map(Tensor.numel, tensors)) == sizes else None

    def _place_of(self, table: np.ndarray) -> tuple[int, int]:
        """Its address, which NumPy is slow to tell, and its number of parameters."""
        if table is not self._table[0]:
            self._table = table, table.ctypes.data, table.shape[2]
        return self._table[1:]

    def _found(self, pairs: int) -> np.ndarray:
        return self._results[: len(self.params) * pairs].reshape(-1, pairs).copy()

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        if (found := self._pointers(gradients)) is None:
            return super().update(gradients, table)
        arguments, built = (*self._own, address(found), *self._place_of(table)), library()
        if isinstance(self.rule, Shampoo):
            (count,), stale = self.context.counts, self.context.stale
            if mix := gram_mix(count, 1):
                built.update_grams(*arguments, mix)
            if stale is not None and not built.refresh_roots(*self._own, damping(count), min(count, GRAM_MEMORY)):
                refresh_roots(self.context, stale)
        built.update(*arguments, self.params[0].exact_decay)
        return torch.autograd.graph.increment_version([param.weight for param in self.params])

    def keep(self, gradients: Gradients, chosen: Tensor | None) -> None:
        if chosen is not None or gradients[self.indices[0]] is None or (found := self._pointers(gradients)) is None:
            return super().keep(gradients, chosen)
        library().keep(*self._own, address(found))

    def sample(self, gradients: Gradients, table: np.ndarray, momentum: Momentum) -> Tensor | np.ndarray:
        if (found := self._pointers(gradients)) is None:
            return super().sample(gradients, table, momentum)
        library().sample(*self._own, address(found), *self._place_of(table), self._results_at)
        return self._found(len(dot_products.pairs))

    def measure_move(self) -> Tensor | np.ndarray:
        if (found := self._pointers()) is None:
            return super().measure_move()
        library().measure_move(*self._own, address(found), self._results_at)
        return self._found(len(move_products.pairs))

    def begin_move(self, chosen: Tensor | None) -> None:
        if chosen is not None or (found := self._pointers()) is None:
            return super().begin_move(chosen)
        library().begin_move(*self._own, address(found))

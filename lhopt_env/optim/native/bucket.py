"""A bucket whose update is one call of compiled code."""

from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.sums import DotProducts
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.native.library import address, are_floats, library, pointers
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Rule
from lhopt_env.optim.rules.shampoo import GRAM_MEMORY, Shampoo, refresh_roots
from lhopt_env.optim.rules.sides import LARGEST_BLOCK, damping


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
        self._sizes, self._work = array("q", (param.size for param in self.params)), workspace.data_ptr()
        self._structs = array("q", chain(*map(self._as_struct, self.indices, self.params, self.rules)))
        self._own = address(self._structs), len(self.params)

    def _as_struct(self, index: int, param: Param, rule: Rule) -> list[int]:
        """The fields of `Param` in update.c."""
        at = {name: param.state[name].data_ptr() for name in self.state}
        if not isinstance(rule, Shampoo):
            return [index, param.size, at["momentum"], at["variance"], *[0] * 12]
        fields = [index, param.size, at["momentum"], 0, at["direction"], at["usual_norm"]]
        for name, side in (("left", rule.left), ("right", rule.right)):
            fields += [side.length, side.blocks, side.size, at[f"{name}_gram"], at[f"{name}_root"]]
        return fields

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        weights = [param.weight for param in self.params]
        tensors = weights + [gradients[index] for index in self.indices]
        if (found := pointers(tensors)) is None or array("q", map(Tensor.numel, tensors)) != 2 * self._sizes:  # type: ignore[arg-type]
            return super().update(gradients, table)
        arguments = (*self._own, address(found), table.__array_interface__["data"][0], table.shape[2], self._work)
        if isinstance(self.rule, Shampoo):
            (count,), stale = self.context.counts, self.context.stale
            if mix := self.rule.gram_mixes(self.context)[0]:
                library().update_grams(*arguments, mix)
            if stale is not None and not library().refresh_roots(
                *self._own, self._work, damping(count), min(count, GRAM_MEMORY)
            ):
                refresh_roots(self.context, stale)
        library().update(*arguments, self.params[0].exact_decay)
        return torch.autograd.graph.increment_version(weights)

    def dot_products(self, products: DotProducts, flats: Sequence[Tensor]) -> Tensor:
        if (found := pointers(flats)) is None:
            return super().dot_products(products, flats)
        result, pairs = self.u.new_empty(len(self.params), len(products.pairs)), array("q", chain(*products.pairs))
        sizes = address(self._sizes), len(self._sizes)
        library().dot_products(result.data_ptr(), address(found), *sizes, address(pairs), len(pairs))
        return result

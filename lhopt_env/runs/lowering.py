"""Rewrites of operators that are slow, or wrong, once a member axis is added."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten

LOWERINGS: dict[Any, Callable[..., Any]] = {
    # The native kernel changes the running statistics without saying so, which a captured graph would miss.
    **get_decompositions([aten.native_batch_norm, aten.native_batch_norm_backward]),
}


def _lowers(operator: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a rewrite. One that returns `NotImplemented` leaves the operator as it is."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS[operator] = function
        return function

    return register


@_lowers(aten.detach.default)
def _detach(x: Tensor) -> Tensor:
    return x

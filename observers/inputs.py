"""Fingerprints of the examples that a model is given, so that a run can tell when its data repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lhopt_env.observers.hooks import HookOwner

# Of a longer example only this many values are read, evenly spaced.
MOST_VALUES = 2048
MOST_EXAMPLES = 4096
# Fingerprints are whole numbers below this, which float64 holds exactly.
_RANGE = 2**52


@lru_cache(maxsize=64)
def _multipliers(device: torch.device, count: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).randint(2**62, size=count, dtype=np.int64) | 1).to(device)


def fingerprints(arguments: Any, leading: int = 1) -> Tensor:
    """A hash of each example in the tensors, over their `leading` axes. Integer sums make it the same on any device."""
    if not (inputs := _tensors(arguments)):
        return torch.zeros(0, dtype=torch.int64)
    shape, device, total = inputs[0].shape[:leading], inputs[0].device, None
    for tensor in inputs:
        if tensor.shape[:leading] == shape and tensor.device == device:
            rows = tensor.detach() if tensor.requires_grad else tensor
            rows = rows if rows.ndim == leading + 1 else rows.reshape(*shape, -1)
            if shape[-1] > MOST_EXAMPLES or rows.shape[-1] > MOST_VALUES:
                rows = rows[..., :MOST_EXAMPLES, :: -(-rows.shape[-1] // MOST_VALUES)]
            bits = rows.float().view(torch.int32) if rows.is_floating_point() else rows.long()
            hashes = (bits * _multipliers(device, rows.shape[-1])).sum(-1)
            total = hashes if total is None else hashes.add_(total, alpha=1_000_003)
    assert total is not None
    return total.bitwise_xor_(total >> 32).bitwise_and_(_RANGE - 1)


def _tensors(arguments: Any) -> list[Tensor]:
    # Flattening the usual call, of tensors alone, would take longer than hashing it.
    flat = type(arguments) is tuple and all(type(each) is Tensor for each in arguments)
    leaves = arguments if flat else pytree.tree_leaves(arguments)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and _has_rows(leaf)]


def _has_rows(tensor: Tensor) -> bool:
    # A tracer's tensors, and those of a vmap that has ended, have no values to read.
    if type(tensor) is not Tensor or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_meta)
    return dense and tensor.ndim > 0 and tensor.numel() > 0


class _Seen(BaseException):
    """Ends a forward pass whose input is all that was wanted."""


class Inputs(HookOwner):
    """Keeps the arguments of a step's first training pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._arguments: Any = None
        self._interrupts = False
        # A framework's module may never be called itself, and then its first part stands in.
        first = next((part for part in model.children() if next(part.parameters(), None) is not None), None)
        for module in (model,) if first is None else (model, first):
            self.hook_module(module, nn.Module.register_forward_pre_hook, self._see, with_kwargs=True)

    def _see(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # One index into a table, such as a user's, is only a part of an example, and comes back all the time.
        lone_indices = isinstance(module, nn.Embedding) and args and args[0].ndim == 1
        if self._arguments is None and torch.is_grad_enabled() and not lone_indices:
            self._arguments = (*args, *kwargs.values())
            if self._interrupts:
                raise _Seen

    def take(self) -> Tensor:
        """`[examples]`: the fingerprints of what the model was first given since the last call."""
        arguments, self._arguments = self._arguments, None
        return fingerprints(arguments)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Passes inside are no training passes, even if they take a derivative."""
        arguments = self._arguments
        try:
            yield
        finally:
            self._arguments = arguments

    def peek(self, forward: Callable[[], object]) -> list[Tensor]:
        """The inputs of a pass that runs only until it reaches the model."""
        self._arguments, self._interrupts = None, True
        with suppress(_Seen):
            forward()
        self._interrupts = False
        return _tensors(self._arguments)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_arguments": None}

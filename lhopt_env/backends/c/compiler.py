"""Runs the optimiser's functions of a stack: compiled where that can be done, else as they are."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lhopt_env.backends.c.kernel import Kernel
from lhopt_env.backends.c.rows import RowKernel
from lhopt_env.compiler.toolchain import Toolchain, Unsupported
from lhopt_env.optim.rules.base import Kernels

_log = logging.getLogger(__name__)


class _Shaped(NamedTuple):
    """Stands for a tensor among a function's arguments."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Compiler(Kernels):
    tools: Toolchain

    def along_rows(self, function: Callable[..., Any], *tensors: Any) -> Any:
        """`function(*tensors)`, for a function that `RowKernel` describes."""
        if not _plain(tensors):
            return function(*tensors)
        size = tensors[0].shape[1]
        kernel = _row_kernel(function, tuple([tensor.shape[1] == size for tensor in tensors]), self.tools)
        return function(*tensors) if kernel is None else kernel(tensors)

    def across_members(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which gives a tensor or nothing. Tensors are `[members, ...]`; the rest hash."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        members = tensors[0].shape[0]
        if 3 * members < self.tools.lanes or not _plain(tensors):
            return function(*arguments)
        key = tuple([_Shaped(each.shape[1:]) if isinstance(each, Tensor) else each for each in arguments])
        kernel = _kernel(function, key, self.tools)
        if kernel is None:
            return function(*arguments)
        results = kernel(*tensors)
        return results[0].squeeze(1) if results else None


def _plain(tensors: Any) -> bool:
    return all(tensor.dtype is torch.float32 and tensor.is_contiguous() for tensor in tensors)


@lru_cache(maxsize=256)
def _row_kernel(function: Callable[..., Any], wide: tuple[bool, ...], tools: Toolchain) -> RowKernel | None:
    try:
        return RowKernel(function, wide, tools)
    except Unsupported as reason:
        _log.info("%s is not compiled: %s.", function, reason)
        return None


@lru_cache(maxsize=4096)
def _kernel(function: Callable[..., Any], arguments: tuple[Any, ...], tools: Toolchain) -> Kernel | None:
    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(next(given) if isinstance(each, _Shaped) else each for each in arguments))

    example = [torch.ones(1, *each.shape, dtype=torch.float32) for each in arguments if isinstance(each, _Shaped)]
    try:
        return Kernel(of_tensors, example, [True] * len(example), tools)
    except Unsupported as reason:
        _log.info("%s is not compiled: %s.", function.__name__, reason)
        return None

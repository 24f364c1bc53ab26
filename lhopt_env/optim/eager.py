"""Keeps bookkeeping out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without the seconds that it would add to our import."""
    return _disable_dynamo(function)  # type: ignore[return-value]

"""Knows the living `DistributedDataParallel` wrappers. Neither a module nor a parameter knows its own."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lhopt_env.observers.hooks import HookOwner

_SEEN: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()
_MAY_HAVE_MISSED = dist.is_available() and dist.is_initialized()


def _note(module: Any, *unused: Any) -> None:
    if isinstance(module, DistributedDataParallel):
        _SEEN[module] = None


# Frameworks wrap a model after its optimiser is made, and torch reports each module that takes another in.
register_module_module_registration_hook(_note)


def wrappers_of(parameters: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """The newest wrapper of each of the parameters. An older one is left from an earlier run."""
    left, found = set(parameters), []
    for wrapper in reversed(list(_SEEN)):
        if hasattr(wrapper, "reducer") and not left.isdisjoint(wrapper.parameters()):
            left -= set(wrapper.parameters())
            found.append(wrapper)
    return found


class WrapperSearch(HookOwner):
    """Until `remove`, looks for a wrapper from before this module was imported: in `model`, else in forward passes."""

    def __init__(self, model: nn.Module | None, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        for module in model.modules() if model is not None else ():
            _note(module)
        if _MAY_HAVE_MISSED and not wrappers_of(parameters):
            self.hook(register_module_forward_pre_hook, self._called)

    def _called(self, module: nn.Module, arguments: Any) -> None:
        _note(module)

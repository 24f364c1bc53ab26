"""Copies of a run's parts, for branching it."""

import copy
import types
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")
Memo = dict[int, Any]
"""As in `copy.deepcopy`: the copy of each object that has been met."""


def copy_only(original: T, memo: Memo, *names: str) -> T:
    """A copy with its own deep copy of these attributes, which shares the others."""
    twin = memo[id(original)] = copy.copy(original)
    for name in names:
        setattr(twin, name, copy.deepcopy(getattr(original, name), memo))
    return twin


class _WithoutGraphs(TorchFunctionMode):
    """torch refuses to copy a result of the forward pass, which models often keep in an attribute."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def copy_model_state(old: nn.Module, new: nn.Module, memo: Memo) -> None:
    """Brings a newly built model to the state of `old`: its tensors, its attributes and the variables of its closures.

    A deep copy of `old` would lose its gradient hooks, and its closures would go on reading `old`.
    """
    modules, tensors = dict(new.named_modules()), dict((*new.named_parameters(), *new.named_buffers()))
    pairs = [(module, modules[path]) for path, module in old.named_modules() if path in modules]
    memo |= {id(module): twin for module, twin in pairs}
    for name, tensor in (*old.named_parameters(), *old.named_buffers()):
        if tensor is tensors.get(name) and tensor.requires_grad:
            raise ValueError(f"Task.model gives the same parameter {name!r} each time, so a run cannot be copied.")
        _take(tensor, tensors.get(name), memo)
    with _WithoutGraphs():
        for module, twin in pairs:
            for name, value in vars(module).items():
                own: Any = vars(twin).get(name)
                if name.startswith("_") and "hooks" in name and isinstance(value, dict):
                    # The hooks that building gave it come first. Whoever added others adds them to the copy.
                    own |= {key: _take(hook, own[key], memo) for key, hook in zip(own, value.values(), strict=False)}
                else:
                    vars(twin)[name] = _take(value, own, memo)


def _take(old: Any, new: Any, memo: Memo) -> Any:
    """A copy of `old`. It is `new`, changed in place, wherever other parts of the new model may refer to that."""
    if id(old) in memo:
        return memo[id(old)]
    if old is new or (isinstance(old, type | weakref.ref | RemovableHandle) and type(old) is type(new)):
        return memo.setdefault(id(old), new) if isinstance(old, nn.Module | Tensor) else new
    if type(old) is not type(new):
        return copy.deepcopy(old, memo)
    if isinstance(old, Tensor) and _is_alike(old, new):
        new.requires_grad_(old.requires_grad).detach().copy_(old.detach())
    elif type(old) is dict:
        memo[id(old)] = new
        items = {key: _take(value, new.get(key), memo) for key, value in old.items()}
        new.clear()
        new.update(items)
    elif type(old) is list:
        memo[id(old)] = new
        new[:] = [_take(value, new[index] if index < len(new) else None, memo) for index, value in enumerate(old)]
    elif isinstance(old, types.FunctionType) and old.__code__ is new.__code__:
        memo[id(old)] = new
        for cell, own in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            if cell is not own and cell != types.CellType():
                own.cell_contents = _take(cell.cell_contents, own.cell_contents, memo)
    else:
        return copy.deepcopy(old, memo)
    return memo.setdefault(id(old), new)


def _is_alike(old: Tensor, new: Tensor) -> bool:
    writable = new.layout == torch.strided and (0 not in new.stride() or new.numel() <= 1)
    return writable and old.is_leaf and new.is_leaf and (old.shape, old.dtype) == (new.shape, new.dtype)

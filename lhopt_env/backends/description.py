"""Describes everything that a model's or a loss's Python code can read, apart from parameters and buffers.

A traced graph freezes all of that. So members may share a graph only if their descriptions are equal, a graph stays
right only while the description does not change, and the description is the key under which the graph is cached.
"""

import dis
import io
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lhopt_env.backends.base import CannotStack

Description = tuple[tuple[str, Any], ...]
"""Hashable values, each beside the name of the attribute or variable that leads to it."""

# A loss can reach a whole data set. Past these sizes a value is held, and not read unless it has to be compared.
MOST_VALUES = 65_536
MOST_ITEMS = 1024
_ATOMS = {bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, types.CodeType}
_CONTAINERS = {list, tuple, set, frozenset, deque, dict}
# A module has a dozen of these, mostly empty.
_REGISTRIES = {dict, OrderedDict, set}


class _Held:
    """Equal for the same object, unless it was written to in between, and for tensors of the same values."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.version = value._version if isinstance(value, Tensor) and not value.is_inference() else 0

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Held) or self.value is other.value:
            return self.version == getattr(other, "version", None)
        pair = (self.value, other.value)
        if not all(isinstance(each, Tensor) and not each.is_meta for each in pair):
            return False
        return torch.equal(*(each.to_dense() for each in pair))


@cache
def _is_library(module: str | None) -> bool:
    """The globals and class attributes of installed code are not followed. Its objects' attributes are."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    known = module != "builtins" and (module or "").partition(".")[0] in {"lhopt_env", *sys.stdlib_module_names}
    return known or "site-packages" in file or "dist-packages" in file


@lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, str], ...]:
    """The globals and the attributes that `code` names, each beside its instruction."""
    inner = (pair for each in code.co_consts if isinstance(each, types.CodeType) for pair in _names_in(each))
    return (*((each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname), *inner)


def _read_by(function: types.FunctionType) -> dict[str, Any]:
    read = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__, **vars(function)}
    names = _names_in(function.__code__)
    if not _is_library(function.__globals__.get("__name__")):
        read |= {name: function.__globals__.get(name) for instruction, name in names if "GLOBAL" in instruction}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        read[name] = None if cell == types.CellType() else cell.cell_contents
    for module in [each for each in read.values() if isinstance(each, types.ModuleType)]:
        if not _is_library(module.__name__):
            read |= {f"{module.__name__}.{name}": vars(module).get(name) for _, name in names}
    return read


def _class_parts(kind: type) -> dict[str, Any]:
    if _is_library(kind.__module__):
        return {}
    own = {name: each for name, each in vars(kind).items() if name not in ("__init__", "__slotnames__", "_abc_impl")}
    return own | {"bases": kind.__bases__}


def _tensor(tensor: Tensor) -> Any:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.is_cpu:
        values: Any = _Held(tensor)
    elif tensor.numel() > MOST_VALUES or tensor.is_quantized:
        values = _Held(tensor)
    else:
        flat = tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        values = flat.view(torch.uint8).numpy().tobytes()
    return tensor.shape, tensor.dtype, tensor.device, values


def _split(name: str, value: Any) -> tuple[Any, Any]:
    """What identifies `value` itself, and the values inside it: a dict by name, or else a sequence."""
    if type(value) in _CONTAINERS:
        if len(value) <= MOST_ITEMS:
            return type(value), value
        items = (*value, *value.values()) if type(value) is dict else tuple(value)
        return (len(value), items if set(map(type, items)) <= _ATOMS else _Held(value)), ()
    if isinstance(value, nn.Module):
        parts = {key: each for key, each in vars(value).items() if type(each) not in _REGISTRIES or each}
        # Hooks are kept under keys that count up through the process.
        hooks = {
            key: list(each.values()) for key, each in parts.items() if type(each) is OrderedDict and "hooks" in key
        }
        return None, parts | hooks | {"class": type(value)}
    if isinstance(value, Tensor):
        return _tensor(value), vars(value)
    if isinstance(value, np.ndarray):
        small = value.size <= MOST_VALUES and not value.dtype.hasobject
        return (value.shape, value.dtype, value.tobytes() if small else _Held(value)), ()
    if isinstance(value, types.FunctionType):
        return value.__code__, _read_by(value)
    if isinstance(value, types.MethodType):
        return None, (value.__func__, value.__self__)
    if isinstance(value, type):
        return (value.__module__, value.__qualname__), _class_parts(value)
    if isinstance(value, property | staticmethod | classmethod):
        return None, (value.fget if isinstance(value, property) else value.__func__,)
    if isinstance(value, weakref.ref):
        return None, (value(),)
    if isinstance(value, RemovableHandle | types.GetSetDescriptorType | types.MemberDescriptorType):
        return None, ()
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        raise CannotStack(f"its Python code keeps state in the iterator {name!r}")
    try:
        # What pickle would save: the state of a random generator, a partial's arguments, an object's attributes.
        reduced = value.__reduce_ex__(4)
    except Exception:
        return _Held(value), ()
    if isinstance(reduced, str):
        return _Held(value), ()
    return None, (type(value), *reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None))


def describe(root: Any) -> Description:
    """Follows attributes, containers, closures, and the globals that the user's functions name."""
    registered = list(_registered(root)) if isinstance(root, nn.Module) else []
    # Each object is kept beside its number, so that its id cannot be used again during the walk.
    seen = {id(tensor): (number, tensor) for number, (_, tensor) in enumerate(registered)}
    found: list[tuple[str, Any]] = [(name, (t.shape, t.dtype, t.requires_grad)) for name, t in registered]
    waiting = [("", root)]
    while waiting:
        name, value = waiting.pop()
        if id(value) in seen:
            found.append((name, ("again", seen[id(value)][0])))
            continue
        if type(value) is not tuple:
            seen[id(value)] = (len(seen), value)
        own, parts = _split(name, value)
        if type(parts) is not dict:
            pairs = [(name, "None" if part is None else part) for part in parts]
        elif all(type(key) is str for key in parts):
            pairs = list(parts.items())
        else:
            pairs = [(name, part) for pair in parts.items() for part in pair]
        found.append((name, own))
        for pair in pairs:
            part = pair[1]
            if type(part) in _ATOMS:
                found.append(pair)
            # A result of the latest forward pass, such as an auxiliary loss, is made anew by the next one.
            elif part is not None and not (type(part) is Tensor and part.grad_fn is not None):
                found.append((pair[0], None))
                waiting.append(pair)
    return tuple(found)


def _registered(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise CannotStack(f"{name!r} is not a plain, dense tensor")
        # torch has no public way to list a tensor's hooks.
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise CannotStack(f"its parameter {name!r} has a gradient hook")
        yield name, tensor


def difference(first: Description, second: Description) -> str:
    """The name under which two unequal descriptions first differ."""
    return next((a[0] or b[0] for a, b in zip(first, second, strict=False) if a != b), "")

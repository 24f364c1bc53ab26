"""Builds the C code, and finds the tensors that it can read."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lhopt_env.compiler.toolchain import Unsupported, toolchain
from lhopt_env.observers.moves import move_products
from lhopt_env.observers.sums import dot_products
from lhopt_env.optim.params import Gradients
from lhopt_env.optim.rules import shampoo, sides
from lhopt_env.optim.rules.base import Coefficients

_POINTER, _LONG, _FLOAT = ctypes.c_void_p, ctypes.c_long, ctypes.c_float
_OF_SIDES = ("LARGEST_BLOCK", "DOMINANT", "NEGLIGIBLE", "NEGLIGIBLE_SHARE", "SMALLEST_MEAN")
_CONSTANTS = {
    **{name.upper(): place for place, name in enumerate(Coefficients._fields)},
    **{name: getattr(shampoo, name) for name in ("UPDATE_RMS", "FADE_BELOW", "USUAL_MIX")},
    **{name: getattr(sides, name) for name in _OF_SIDES},
    "SAMPLE_PAIRS": ", ".join(f"{a}, {b}" for a, b in dot_products.pairs),
    "MOVE_PAIRS": ", ".join(f"{a}, {b}" for a, b in move_products.pairs),
}
_kind = attrgetter("__class__", "is_cpu", "dtype", "layout")
_READABLE = {(kind, True, torch.float32, torch.strided) for kind in (Tensor, torch.nn.Parameter)}


@cache
def library() -> Any:
    """`None` without a compiler. All then runs in torch."""
    source = "".join(f"#define {name} {value}\n" for name, value in _CONSTANTS.items())
    source += "".join(Path(__file__).with_name(name).read_text() for name in ("matrices.c", "update.c", "samples.c"))
    try:
        built = toolchain().build(source)
    except Unsupported:
        return None
    bucket: list[Any] = [_POINTER, _LONG, _POINTER]
    step = [*bucket, _POINTER, _POINTER, _LONG]
    built.update.argtypes, built.update_grams.argtypes = [*step, ctypes.c_int], [*step, _FLOAT]
    built.refresh_roots.argtypes, built.sample.argtypes = [*bucket, _FLOAT, _FLOAT], [*step, _POINTER]
    built.keep.argtypes = built.begin_move.argtypes = [*bucket, _POINTER]
    built.measure_move.argtypes = [*bucket, _POINTER, _POINTER]
    built.squared_norms.argtypes, built.squared_norms.restype = [_POINTER, _POINTER, _LONG], ctypes.c_double
    return built


def are_floats(tensors: Sequence[Any]) -> bool:
    """Whether they are plain float32 tensors on the CPU."""
    return _READABLE.issuperset(map(_kind, tensors))


def pointers(tensors: Sequence[Any]) -> "array[int] | None":
    """`None` where torch has to do the work, as also under a dispatch mode, which expects to see all of it."""
    if are_floats(tensors) and all(map(Tensor.is_contiguous, tensors)) and not is_in_torch_dispatch_mode():
        return array("q", map(Tensor.data_ptr, tensors))
    return None


def address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


def usual_norm(gradients: Gradients) -> float | None:
    """The norm of the whole gradient, unless it cannot be read here or its squares leave the range of float32."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present or (found := pointers(present)) is None or library() is None:
        return None
    sizes = array("q", map(Tensor.numel, present))
    norm = math.sqrt(library().squared_norms(address(found), address(sizes), len(sizes)))
    return norm if 1e-15 <= norm < math.inf else None

"""A compiled function of a stack."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lhopt_env.backends.c.program import Call, Program
from lhopt_env.backends.c.translation import Translation, results_of, trace
from lhopt_env.backends.c.values import Buffer, Value, View, contiguous_strides, whole
from lhopt_env.compiler.toolchain import Toolchain, Unsupported

# Vectors in the workspace. A function that needs more is bound by memory, and torch's kernels are blocked for that.
LARGEST_WORKSPACE = 4_000_000
# A thread is worth waking for a function whose workspace has this many vectors.
THREADS_FROM = 8_000

_local = threading.local()


class Refused(Exception):
    """torch has to take this call."""


def _workspace(size: int) -> int:
    """The address of `size` bytes that all of this thread's kernels use in turn, so that they stay in the cache."""
    if getattr(_local, "size", -1) < size:
        _local.memory, _local.size = torch.empty(size, dtype=torch.uint8, device="cpu"), size
    return _local.memory.data_ptr()


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(threads)


@cache
def _transfers(tools: Toolchain) -> int:
    library = tools.build(Path(__file__).with_name("transfer.c").read_text())
    return ctypes.addressof(ctypes.c_char.in_dll(library, "transfers"))


class Kernel:
    """`function` of one member's tensors, for any number of members. It may change its inputs.

    A call takes contiguous tensors of the example's shapes, behind an axis of members where `stacked` says so.
    The first is stacked.
    """

    def __init__(
        self, function: Callable[..., Any], example: Sequence[Tensor], stacked: Sequence[bool], tools: Toolchain
    ) -> None:
        self._example, self._stacked, self._tools = example, stacked, tools
        self._program = Program(tools.registers)
        self._taken: dict[int, Value] = {}
        module = trace(function, example)
        translation = Translation(module, self._program, self._take)
        results = translation.values()
        made = [node.meta["val"] for node in results_of(module.graph.output_node())]
        self._results = [(tuple(tensor.shape), tensor.dtype) for tensor in made]
        dtypes = [tensor.dtype for tensor in (*example, *made)]
        for position, value in (dict(enumerate(results, len(example))) | translation.changed).items():
            self._give(position, value, dtypes[position])
        self._size = self._program.lay_out(tools.lanes)
        if self._size > LARGEST_WORKSPACE:
            raise Unsupported("its tensors are too large to gain from it")
        self._constants = translation.constants
        self._addresses = (ctypes.c_void_p * len(self._constants))(*(each.data_ptr() for each in self._constants))
        self._pointers = ctypes.c_void_p * len(dtypes)
        self._transfers = _transfers(tools)
        self._run = tools.build(self._source()).run
        self._run.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 2
        del self._example, self._program, self._taken

    def _take(self, position: int) -> Value:
        if position not in self._taken:
            tensor, stacked = self._example[position], self._stacked[position]
            size, source = tensor.numel(), f"tensors[{position}]"
            if tensor.dtype not in (torch.float32, torch.int64) or not size:
                raise Unsupported(f"it takes {tensor.dtype} of shape {tuple(tensor.shape)}")
            buffer = Buffer(size, not stacked)
            view = (View(buffer, 0, ()),)
            if tensor.dtype == torch.int64:
                rest = f"+ first * {size}, {size}, members, LANES" if stacked else f", {size}, 1, 1"
                self._program.calls.append(
                    Call(f"refused |= io->load_integers((float *){{}}, (int64_t *){source}{rest});", view)
                )
            elif stacked:
                self._program.calls.append(
                    Call(f"io->load_floats({{}}, (float *){source} + first * {size}, {size}, members);", view)
                )
            else:
                buffer.address = f"(float *){source}"
            self._taken[position] = whole(buffer, tuple(tensor.shape))
        return self._taken[position]

    def _give(self, position: int, value: Value, dtype: torch.dtype) -> None:
        if dtype == torch.bool or not (position >= len(self._stacked) or self._stacked[position]):
            raise Unsupported("it gives truth values, or changes a tensor that the members share")
        if value.shared or not isinstance(value.term, View) or value.term.strides != contiguous_strides(value.shape):
            value = self._program.copy(value, shared=False, padded=False)
        kind, name = ("float", "floats") if dtype == torch.float32 else ("int64_t", "integers")
        size = math.prod(value.shape)
        text = f"io->store_{name}(({kind} *)tensors[{position}] + first * {size}, {{}}, {size}, members);"
        self._program.calls.append(Call(text, (value.view,)))

    def _source(self) -> str:
        functions, calls = self._program.functions, self._program.calls
        return "\n".join(
            [
                *(f"static __attribute__((noinline)) void {name}{text}" for text, name in functions.items()),
                "int run(const Transfers *io, void **tensors, void **constants, V *work, long first, long end) {",
                "int refused = 0;",
                "for (; first < end; first += LANES) {",
                "long members = end - first < LANES ? end - first : LANES;",
                *(text.format(*(f"({v.buffer.address} + {v.offset})" for v in views)) for text, views, _ in calls),
                "}\nreturn refused;\n}",
            ]
        )

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        tools, members = self._tools, tensors[0].shape[0]
        results = [torch.empty((members, *shape), dtype=dtype, device="cpu") for shape, dtype in self._results]
        pointers = self._pointers(*[tensor.data_ptr() for tensor in (*tensors, *results)])

        def run(first: int, end: int) -> int:
            return self._run(
                self._transfers, pointers, self._addresses, _workspace(4 * tools.lanes * self._size), first, end
            )

        threads = torch.get_num_threads() if self._size >= THREADS_FROM else 1
        share = tools.lanes * math.ceil(members / tools.lanes / threads)
        if share >= members:
            refused = run(0, members)
        else:
            starts = range(0, members, share)
            refused = sum(
                _pool(os.getpid(), threads).map(lambda first: run(first, min(first + share, members)), starts)
            )
        if refused:
            raise Refused("an index is out of range, or a whole number too large for a float")
        return results

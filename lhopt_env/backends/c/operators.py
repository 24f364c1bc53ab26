"""torch's operators, other than the element-wise ones, as loops of a `Program`. Each method has its operator's name."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lhopt_env.backends.c.program import Program
from lhopt_env.backends.c.values import Formula, Shape, Value, constant
from lhopt_env.compiler.toolchain import Unsupported

Axes = Sequence[int] | int | None


class Operators:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._padded: dict[tuple[Value, Shape], Value] = {}

    def _broadcast(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        # Else it would be computed again for each repeat.
        repeats = math.prod(shape) > math.prod(x.shape) and not x.is_free
        return (self._program.stored(x) if repeats else x).viewed(lambda t: t.expand(shape))

    def apply(self, template: str, *operands: Value | float) -> Value:
        values = [operand if isinstance(operand, Value) else constant(operand) for operand in operands]
        shape = tuple(torch.broadcast_shapes(*(value.shape for value in values)))
        return Value(shape, Formula(template, tuple(self._broadcast(value, shape).term for value in values)))

    def expand(self, x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
        return self._broadcast(x, x.viewed(lambda t: t.expand(shape)).shape)

    def view(self, x: Value, shape: Sequence[int]) -> Value:
        try:
            return x.viewed(lambda t: t.view(shape))
        except (RuntimeError, ValueError):
            return self._program.packed(x).viewed(lambda t: t.view(shape))

    _unsafe_view = reshape = view

    def split_with_sizes(self, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
        return [_part(x, dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def copy(self, x: Value, source: Value, non_blocking: bool = False) -> Value:
        return self._broadcast(source, x.shape)

    def cat(self, parts: Sequence[Value], dim: int = 0) -> Value:
        shape, start = list(parts[0].shape), 0
        shape[dim] = sum(part.shape[dim] for part in parts)
        result = self._program.empty(tuple(shape), all(part.shared for part in parts))
        for part in parts:
            self._program.write(_part(result, dim, start, part.shape[dim]), part)
            start += part.shape[dim]
        return result

    def _replace(self, x: Value, piece: Value, where: Any) -> Value:
        result = self._program.copy(x, x.shared and piece.shared)
        self._program.write(result.viewed(where), piece)
        return result

    def slice_scatter(self, x: Value, piece: Value, *where: Any) -> Value:
        return self._replace(x, piece, lambda t: torch.ops.aten.slice(t, *where))

    def select_scatter(self, x: Value, piece: Value, dim: int, index: int) -> Value:
        return self._replace(x, piece, lambda t: t.select(dim, index))

    def _reduce(self, x: Value, dim: Axes, keepdim: bool, combine: str, start: str) -> Value:
        named = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
        over = [axis % len(x.shape) for axis in named] if x.shape else []
        result = self._program.reduce(x, over, combine, start)
        return result if keepdim or not over else result.viewed(lambda t: t.squeeze(over))

    def sum(self, x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
        return self._reduce(x, dim, keepdim, "{} + {}", "0")

    def amax(self, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        return self._reduce(x, dim, keepdim, "larger({}, {})", "-INF")

    def any(self, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        return self.apply("truth({} != 0)", self.sum(self.apply("truth({} != 0)", x), dim, keepdim))

    def mean(self, x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
        total = self.sum(x, dim, keepdim)
        return self.apply("{} / {}", total, math.prod(x.shape) / math.prod(total.shape))

    def var_mean(self, x: Value, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> list[Value]:
        x = self._program.stored(x)
        mean = self._program.stored(self.mean(x, dim, True))
        squares = self.sum(self.apply("({0} - {1}) * ({0} - {1})", x, mean), dim, keepdim)
        count = math.prod(x.shape) / math.prod(mean.shape) - (1 if correction is None else correction)
        return [self.apply("{} / {}", squares, count), self.view(mean, squares.shape)]

    def var(self, x: Value, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Value:
        return self.var_mean(x, dim, correction, keepdim)[0]

    def linalg_vector_norm(
        self, x: Value, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
    ) -> Value:
        if order != 2:
            raise Unsupported(f"it takes a norm of order {order}")
        return self.apply("root({})", self.sum(self.apply("{0} * {0}", x), dim, keepdim))

    def bmm(self, left: Value, right: Value) -> Value:
        return self._program.multiply(left, right)

    def mm(self, left: Value, right: Value) -> Value:
        return self.bmm(*(x.viewed(lambda t: t[None]) for x in (left, right))).viewed(lambda t: t[0])

    def addmm(self, x: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
        multiply = self.mm if len(left.shape) == 2 else self.bmm
        return self.apply("{} * {} + {} * {}", beta, x if beta else 0, alpha, multiply(left, right))

    baddbmm = addmm

    def gather(self, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
        return self._program.gather(x, dim % len(x.shape), index)

    def scatter(self, x: Value, dim: int, index: Value, values: Value | float, operator: str = "=") -> Value:
        if not isinstance(values, Value):
            values = constant(values, index.shape)
        corner = values.viewed(lambda t: t[tuple(map(slice, index.shape))])
        return self._program.scatter(x, dim % len(x.shape), index, corner, operator)

    def scatter_add(self, x: Value, dim: int, index: Value, values: Value) -> Value:
        return self.scatter(x, dim, index, values, "+=")

    def embedding(self, table: Value, ids: Value, *unused: Any) -> Value:
        rows = self.expand(self.view(ids, (-1, 1)), (-1, table.shape[1]))
        return self.view(self.gather(table, 0, rows), (*ids.shape, table.shape[1]))

    def embedding_dense_backward(self, gradient: Value, ids: Value, rows: int, padding: int, scaled: bool) -> Value:
        if scaled:
            raise Unsupported("it scales an embedding's gradient by frequency")
        width, ids = gradient.shape[-1], self.view(ids, (-1, 1))
        gradient = self.view(gradient, (-1, width))
        if padding >= 0:
            gradient = self.apply("pick({} == {}, splat(0), {})", ids, padding, gradient)
        return self.scatter_add(constant(0, (rows, width)), 0, self.expand(ids, (-1, width)), gradient)

    def _patches(self, images: Value, window: "Window") -> Value:
        """`[examples * height * width, channels * kernel]`."""
        if any(window.padding):
            images = self._program.stored(images)
            key = (images, window.padded(images.shape))
            if key not in self._padded:
                self._padded[key] = self._replace(constant(0, key[1]), images, window.inside)
            images = self._padded[key]
        patches = self._program.packed(self._program.stored(images).viewed(window.patches))
        return self.view(patches, (-1, images.shape[1] * math.prod(window.kernel)))

    def convolution(self, images: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
        window = Window(weight.shape, *options)
        rows = self.mm(self._patches(images, window), _transposed(self.view(weight, (weight.shape[0], -1))))
        rows = rows if bias is None else self.apply("{} + {}", rows, bias)
        shape = constant(0, window.padded(images.shape)).viewed(window.patches).shape[:3]
        return self.view(rows, (*shape, -1)).viewed(lambda t: t.permute(0, 3, 1, 2))

    def convolution_backward(self, gradient: Value, images: Value, weight: Value, _: Any, *options: Any) -> list[Any]:
        window, wanted = Window(weight.shape, *options[:-1]), options[-1]
        rows = self._program.stored(self.view(gradient.viewed(lambda t: t.permute(0, 2, 3, 1)), (-1, weight.shape[0])))
        results: list[Any] = [None, None, self.sum(rows, 0) if wanted[2] else None]
        if wanted[1]:
            results[1] = self.view(self.mm(_transposed(rows), self._patches(images, window)), weight.shape)
        if wanted[0]:
            parts = self.mm(rows, self.view(weight, (weight.shape[0], -1)))
            total = self._program.copy(constant(0, window.padded(images.shape)), shared=False)
            patches = total.viewed(window.patches)
            self._program.add_to(patches, self.view(parts, patches.shape))
            results[0] = total.viewed(window.inside)
        return results


class Window:
    """How a convolution's kernel moves over `[examples, channels, height, width]`."""

    def __init__(self, weight: Shape, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int):
        if len(weight) != 4 or len(stride) != 2 or len(padding) != 2 or transposed or {*dilation, groups} != {1}:
            raise Unsupported("it has a convolution that is not a plain one of two dimensions")
        self.kernel, self._stride, self.padding = weight[2:], stride, padding

    def padded(self, shape: Shape) -> Shape:
        return (*shape[:2], shape[2] + 2 * self.padding[0], shape[3] + 2 * self.padding[1])

    def inside(self, padded: Tensor) -> Tensor:
        top, left = self.padding
        return padded[:, :, top : padded.shape[2] - top, left : padded.shape[3] - left]

    def patches(self, padded: Tensor) -> Tensor:
        """`[examples, height, width, channels, *kernel]`."""
        windows = padded.unfold(2, self.kernel[0], self._stride[0]).unfold(3, self.kernel[1], self._stride[1])
        return windows.permute(0, 2, 3, 1, 4, 5)


def _part(x: Value, dim: int, start: int, length: int) -> Value:
    return x.viewed(lambda t: t.narrow(dim, start, length))


def _transposed(x: Value) -> Value:
    return x.viewed(torch.t)

"""torch's operators, other than the element-wise ones, as loops of a `Program`. Each method has its operator's name."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lhopt_env.backends.c.products import Indexed
from lhopt_env.backends.c.program import Program
from lhopt_env.backends.c.values import Formula, Shape, Value, constant, literal
from lhopt_env.compiler.toolchain import Unsupported

Axes = Sequence[int] | int | None


class Operators:
    def __init__(self, program: Program) -> None:
        self._program = program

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
        return self.addmm(constant(0), left, right, beta=0)

    def addmm(self, x: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
        n, shape = "n" * (len(left.shape) - 2), (*left.shape[:-1], right.shape[-1])
        operands, template = [Indexed(left, n + "rk"), Indexed(right, n + "kc")], f"{literal(alpha)} * {{0}}"
        if beta:
            operands.append(Indexed(self._broadcast(x, shape), n + "rc"))
            template += f" + {literal(beta)} * {{1}}"
        return self._program.multiply(shape, n + "rc", *operands, template=template)

    mm, baddbmm = bmm, addmm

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

    def convolution(self, images: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
        (down, across), (top, left) = _window(weight, *options)
        height = (images.shape[2] + 2 * top - weight.shape[2]) // down + 1
        width = (images.shape[3] + 2 * left - weight.shape[3]) // across + 1
        patches = Indexed(images, ["r", "k", f"y * {down} + i - {top}", f"x * {across} + j - {left}"])
        operands = patches, Indexed(weight, "ckij"), Indexed(bias or constant(0, weight.shape[:1]), "c")
        shape = (images.shape[0], weight.shape[0], height, width)
        return self._program.multiply(shape, "rcyx", *operands, template="{0} + {1}")

    def convolution_backward(self, gradient: Value, images: Value, weight: Value, _: Any, *options: Any) -> list[Any]:
        (down, across), (top, left) = _window(weight, *options[:-1])
        gradient, wanted, multiply = self._program.stored(gradient), options[-1], self._program.multiply
        taps = Indexed(weight, ["k", "c", f"y + {top} - i * {down}", f"x + {left} - j * {across}"])
        patches = Indexed(images, ["k", "c", f"i * {down} + y - {top}", f"j * {across} + x - {left}"])
        return [
            multiply(images.shape, "rcyx", Indexed(gradient, "rkij"), taps) if wanted[0] else None,
            multiply(weight.shape, "rcyx", Indexed(gradient, "krij"), patches) if wanted[1] else None,
            self.sum(gradient, (0, 2, 3)) if wanted[2] else None,
        ]


def _window(weight: Value, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int) -> Any:
    if len(weight.shape) != 4 or len(stride) != 2 or len(padding) != 2 or transposed or {*dilation, groups} != {1}:
        raise Unsupported("it has a convolution that is not a plain one of two dimensions")
    return stride, padding


def _part(x: Value, dim: int, start: int, length: int) -> Value:
    return x.viewed(lambda t: t.narrow(dim, start, length))

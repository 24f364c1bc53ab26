"""The loops of a compiled function, in the order in which they run, and the memory between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lhopt_env.backends.c.products import Indexed, product_code
from lhopt_env.backends.c.values import Buffer, Shape, Value, View, spell, views_in, with_views

# A longer sum is taken in parts, which keeps its rounding error near torch's.
LONGEST_SUM = 256
# Rows whose stride is a multiple of this many vectors would evict one another from the cache, so they get one more.
CROWDED = 32


class Call(NamedTuple):
    """C with a `{}` field for the address of each view."""

    template: str
    views: tuple[View, ...]
    elementwise: bool = False

    def may_overwrite(self, operand: Buffer) -> bool:
        """Whether the result fits there, with each of its elements in the place of the one that it is made from."""
        result = self.views[0]
        aligned = all(view[1:] == result[1:] for view in self.views if view.buffer is operand)
        alike = (operand.size, operand.shared) == (result.buffer.size, result.buffer.shared)
        return self.elementwise and aligned and alike


class Axis(NamedTuple):
    length: int
    strides: Shape
    """One for each view in the loop."""


def _axes(shape: Shape, views: Sequence[View], chosen: Sequence[int]) -> list[Axis]:
    """The loops over the `chosen` axes, with those joined that every view walks as one."""
    axes: list[Axis] = []
    for index in chosen:
        length, strides = shape[index], tuple(view.strides[index] for view in views)
        if axes and axes[-1].strides == tuple(length * stride for stride in strides):
            axes[-1] = Axis(axes[-1].length * length, strides)
        elif length != 1:
            axes.append(Axis(length, strides))
    return axes


def _loop(depth: int, axis: Axis) -> str:
    return f"for (long i{depth} = 0; i{depth} < {axis.length}; i{depth}++)"


def _element(which: int, axes: Sequence[Axis], further: str = "") -> str:
    steps = [f"i{depth} * {axis.strides[which]}" for depth, axis in enumerate(axes) if axis.strides[which]]
    return f"p{which}[{' + '.join([*steps, further or '0'])}]"


def _spell(value: Value, views: Sequence[View], axes: Sequence[Axis]) -> tuple[str, str]:
    """The C that computes an element of `value` from all but the first of `views`, and its name."""
    lines: list[str] = []
    name = spell(value.term, {view: view.read(_element(i, axes)) for i, view in enumerate(views) if i}, lines)
    return "\n".join(lines), name


class Program:
    def __init__(self, registers: int) -> None:
        self._registers = registers
        self.functions: dict[str, str] = {}
        """Each loop's C, with its name. The steps of a recurrent net share theirs."""
        self.calls: list[Call] = []
        self._stored: dict[tuple[Value, bool], Value] = {}

    def _run(self, views: Sequence[View], body: str, elementwise: bool = False) -> None:
        kinds = ("float" if view.buffer.shared else "V" for view in views)
        parameters = "".join(f"{kind} *p{index}, " for index, kind in enumerate(kinds))
        name = self.functions.setdefault(f"({parameters}int *refused) {{\n{body}\n}}", f"loop{len(self.functions)}")
        self.calls.append(Call(f"{name}({'{}, ' * len(views)}&refused);", tuple(views), elementwise))

    @staticmethod
    def empty(shape: Shape, shared: bool, padded: bool = True) -> Value:
        size, strides = 1, list[int]()
        for length in reversed(shape):
            size += padded and length > 1 and size % CROWDED == 0
            strides.insert(0, size * (length > 1))
            size *= length
        return Value(shape, View(Buffer(size, shared), 0, tuple(strides)))

    def write(self, target: Value, value: Value) -> None:
        views = [target.view, *dict.fromkeys(views_in(value.term))]
        axes = _axes(target.shape, views, range(len(target.shape)))
        lines, name = _spell(value, views, axes)
        loops = " ".join(_loop(*each) for each in enumerate(axes))
        self._run(views, f"{loops} {{\n{lines}\n{target.view.write(_element(0, axes), name)}\n}}", elementwise=True)

    def copy(self, value: Value, shared: bool | None = None, padded: bool = True) -> Value:
        result = self.empty(value.shape, value.shared if shared is None else shared, padded)
        self.write(result, value)
        return result

    def packed(self, value: Value, padded: bool = False) -> Value:
        """The value in memory of its own, which is not to be changed."""
        if (value, padded) not in self._stored:
            self._stored[value, padded] = self.copy(value, padded=padded)
        return self._stored[value, padded]

    def stored(self, value: Value) -> Value:
        """The value as a view of memory."""
        return value if isinstance(value.term, View) else self.packed(value, padded=True)

    def reduce(self, value: Value, over: Sequence[int], combine: str, start: str) -> Value:
        """Keeps the axes `over`, at a length of one."""
        shape = tuple(1 if index in over else length for index, length in enumerate(value.shape))
        result = self.empty(shape, value.shared)
        views = [result.view, *dict.fromkeys(views_in(value.term))]
        outer = _axes(value.shape, views, [index for index in range(len(shape)) if index not in over])
        inner = _axes(value.shape, views, sorted(over)) or [Axis(1, (0,) * len(views))]
        length, strides = inner[-1]
        if length > LONGEST_SUM:
            part = max(size for size in range(1, LONGEST_SUM + 1) if length % size == 0)
            inner[-1:] = [Axis(length // part, tuple(part * stride for stride in strides)), Axis(part, strides)]
        axes = outer + inner
        body, name = _spell(value, views, axes)
        for depth in reversed(range(len(outer), len(axes))):
            step = f"s{depth} = {combine.format(f's{depth}', name)};"
            body, name = (
                f"V s{depth} = splat({start});\n{_loop(depth, axes[depth])} {{\n{body}\n{step}\n}}",
                f"s{depth}",
            )
        loops = " ".join(_loop(*each) for each in enumerate(outer))
        self._run(views, f"{loops} {{\n{body}\n{result.view.write(_element(0, outer), name)}\n}}")
        return result

    def gather(self, table: Value, axis: int, index: Value) -> Value:
        if not table.is_free and math.prod(index.shape) < math.prod(table.shape):
            # Only the chosen elements are computed.
            term = with_views(table.term, lambda view: self.gather(Value(table.shape, view), axis, index).view)
            return Value(index.shape, term)
        table = self.stored(table)
        result = self.empty(index.shape, table.shared and index.shared)
        self._by_index(table, axis, index, result, "{own} = {chosen};")
        return result

    def scatter(self, table: Value, axis: int, index: Value, values: Value, operator: str) -> Value:
        """A copy of `table` to which `values` are assigned, by `=` or `+=`."""
        result = self.copy(table, shared=False)
        self._by_index(result, axis, index, self.stored(values), f"{{chosen}} {operator} {{own}};")
        return result

    def _by_index(self, table: Value, axis: int, index: Value, other: Value, statement: str) -> None:
        """Runs `statement` on each `own` element of `other`, and the one of `table` that `index` has `chosen`."""
        strides = tuple(stride * (each != axis) for each, stride in enumerate(table.view.strides))
        views = [table.view._replace(strides=strides), other.view, self.stored(index).view]
        axes = _axes(index.shape, views, range(len(index.shape)))
        # A position that serves a whole row, as an embedding's does, is worked out once.
        depth = max((depth for depth, each in enumerate(axes, 1) if each.strides[2]), default=0)
        loops = ['_Pragma("GCC unroll 4") ' * (n >= depth) + _loop(n, each) for n, each in enumerate(axes)]
        by_lane = not index.shared or table.shared != other.shared
        lanes = ["[l]" * (by_lane and not view.buffer.shared) for view in views]
        at = f"place({_element(2, axes)}{lanes[2]}, {table.shape[axis]}, refused) * {table.view.strides[axis]}"
        body = statement.format(chosen=_element(0, axes, "at") + lanes[0], own=_element(1, axes) + lanes[1])
        lines = [*loops[:depth], "EACH(l)" * by_lane, f"{{ long at = {at};", *loops[depth:], body, "}"]
        self._run(views, "\n".join(lines))

    def multiply(self, shape: Shape, index: str, *operands: Indexed, template: str = "{0}") -> Value:
        """A result of `shape`, with the letters `index` for its axes, as `product_code` describes it."""
        result = self.empty(shape, all(each.value.shared for each in operands))
        stored = [Indexed(result, index), *(Indexed(self.stored(each.value), each.positions) for each in operands)]
        self._run([each.value.view for each in stored], product_code(stored, template, self._registers))
        return result

    def lay_out(self, lanes: int) -> int:
        """Gives each buffer a place in the workspace, which a later one may take over. Returns its size in vectors."""
        last = {view.buffer: time for time, call in enumerate(self.calls) for view in call.views}
        taken: dict[Buffer, tuple[int, int]] = {}
        size = 0
        for time, call in enumerate(self.calls):
            for buffer in (view.buffer for view in call.views if not view.buffer.address):
                start, length = 0, math.ceil(buffer.size / lanes) if buffer.shared else buffer.size
                for begin, end in sorted(taken.values()):
                    if begin - start >= length:
                        break
                    start = end
                # An operand that is not needed again is already in the cache.
                start = next((taken[old][0] for old in taken if last[old] == time and call.may_overwrite(old)), start)
                taken[buffer], size = (start, start + length), max(size, start + length)
                buffer.address = f"({'float' if buffer.shared else 'V'} *)(work + {start})"
            taken = {buffer: place for buffer, place in taken.items() if last[buffer] > time}
        return size

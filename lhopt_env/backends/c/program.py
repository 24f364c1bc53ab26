"""The loops of a compiled function, in the order in which they run, and the memory between them."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from lhopt_env.backends.c.values import Buffer, Formula, Shape, Value, View, spell, views_in, whole

# A longer sum is taken in parts, which keeps its rounding error near torch's.
LONGEST_SUM = 256
# Vectors of one operand that a product goes over repeatedly.
LARGEST_PART = 4096


class Call(NamedTuple):
    """C with a `{}` field for the address of each view."""

    template: str
    views: tuple[View, ...]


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


def _read(view: View, element: str) -> str:
    return f"splat({element})" if view.buffer.shared else element


def _write(view: View, element: str, name: str) -> str:
    return f"{element} = {name}{'[0]' * view.buffer.shared};"


def _tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The block of a product to keep in registers. A step along it takes as long as its products or its loads."""

    def cost(tile: tuple[int, int]) -> float:
        down, across = tile
        return math.ceil(rows / down) * math.ceil(columns / across) * (max(down * across, 8) + 0.7 * (down + across))

    tiles = product(range(1, min(rows, 8) + 1), range(1, min(columns, 8) + 1))
    return min((tile for tile in tiles if math.prod(tile) + min(tile) + 1 <= registers), key=cost)


class Program:
    def __init__(self, registers: int) -> None:
        self._registers = registers
        self.functions: dict[str, str] = {}
        """Each loop's C, with its name. The steps of a recurrent net share theirs."""
        self.calls: list[Call] = []
        self._stored: dict[Value, Value] = {}

    def _run(self, views: Sequence[View], body: str) -> None:
        kinds = ("float" if view.buffer.shared else "V" for view in views)
        parameters = "".join(f"{kind} *p{index}, " for index, kind in enumerate(kinds))
        name = self.functions.setdefault(f"({parameters}int *refused) {{\n{body}\n}}", f"loop{len(self.functions)}")
        self.calls.append(Call(f"{name}({'{}, ' * len(views)}&refused);", tuple(views)))

    @staticmethod
    def empty(shape: Shape, shared: bool) -> Value:
        return whole(Buffer(math.prod(shape), shared), shape)

    def _each(
        self, target: Value, values: Sequence[Value], finish: Callable[..., str], table: Value | None = None
    ) -> None:
        """A loop over `target`. `finish` gets a function that spells a view's element, then the values' names."""
        assert isinstance(target.term, View)
        read = list(dict.fromkeys(view for value in values for view in views_in(value.term)))
        views = [target.term, *read, *(views_in(table.term) if table else ())]
        axes = _axes(target.shape, views, range(len(target.shape)))
        names: dict[Formula | View, str] = {v: _read(v, _element(i + 1, axes)) for i, v in enumerate(read)}
        lines: list[str] = []
        results = [spell(value.term, names, lines) for value in values]
        lines.append(finish(lambda which, further="": _element(which % len(views), axes, further), *results))
        self._run(views, " ".join(_loop(*each) for each in enumerate(axes)) + " {\n" + "\n".join(lines) + "\n}")

    def write(self, target: Value, value: Value) -> None:
        (view,) = views_in(target.term)
        self._each(target, [value], lambda element, name: _write(view, element(0), name))

    def add_to(self, target: Value, value: Value) -> None:
        """`target` may name an element more than once."""
        self.write(target, Value(target.shape, Formula("{} + {}", (target.term, value.term))))

    def copy(self, value: Value, shared: bool | None = None) -> Value:
        result = self.empty(value.shape, value.shared if shared is None else shared)
        self.write(result, value)
        return result

    def packed(self, value: Value) -> Value:
        """The value in contiguous memory, which is not to be changed."""
        if value not in self._stored:
            self._stored[value] = self.copy(value)
        return self._stored[value]

    def stored(self, value: Value) -> Value:
        """The value as a view of memory."""
        return value if isinstance(value.term, View) else self.packed(value)

    def reduce(self, value: Value, over: Sequence[int], combine: str, start: str) -> Value:
        """Keeps the axes `over`, at a length of one."""
        shape = tuple(1 if index in over else length for index, length in enumerate(value.shape))
        result = self.empty(shape, value.shared)
        (target,) = views_in(result.term)
        views = [target, *dict.fromkeys(views_in(value.term))]
        outer = _axes(value.shape, views, [index for index in range(len(shape)) if index not in over])
        inner = _axes(value.shape, views, sorted(over)) or [Axis(1, (0,) * len(views))]
        length, strides = inner[-1]
        if length > LONGEST_SUM:
            part = max(size for size in range(1, LONGEST_SUM + 1) if length % size == 0)
            inner[-1:] = [Axis(length // part, tuple(part * stride for stride in strides)), Axis(part, strides)]
        axes = outer + inner
        names: dict[Formula | View, str] = {v: _read(v, _element(i + 1, axes)) for i, v in enumerate(views[1:])}
        lines: list[str] = []
        name = spell(value.term, names, lines)
        body = "\n".join(lines)
        for depth in reversed(range(len(outer), len(axes))):
            step = f"s{depth} = {combine.format(f's{depth}', name)};"
            body, name = (
                f"V s{depth} = splat({start});\n{_loop(depth, axes[depth])} {{\n{body}\n{step}\n}}",
                f"s{depth}",
            )
        loops = " ".join(_loop(*each) for each in enumerate(outer))
        self._run(views, f"{loops} {{\n{body}\n{_write(target, _element(0, outer), name)}\n}}")
        return result

    def gather(self, table: Value, axis: int, index: Value) -> Value:
        table = self.stored(table)
        (source,) = views_in(table.term)
        result = self.empty(index.shape, table.shared and index.shared)
        (target,) = views_in(result.term)

        def finish(element: Callable[..., str], name: str) -> str:
            found = element(-1, f"place({name}[l], {table.shape[axis]}, refused) * {source.strides[axis]}")
            if index.shared:
                return f"int l = 0; {_write(target, element(0), _read(source, found))}"
            return f"EACH(l) {element(0)}[l] = {found}{'' if table.shared else '[l]'};"

        self._each(result, [index], finish, _along(table, axis, index.shape))
        return result

    def scatter(self, table: Value, axis: int, index: Value, values: Value, operator: str) -> Value:
        """A copy of `table` to which `values` are assigned, by `=` or `+=`."""
        result = self.copy(table, shared=False)
        (target,) = views_in(result.term)

        def finish(element: Callable[..., str], position: str, name: str) -> str:
            found = element(0, f"place({position}[l], {table.shape[axis]}, refused) * {target.strides[axis]}")
            if index.shared:
                return f"int l = 0; {found} {operator} {name};"
            return f"EACH(l) {found}[l] {operator} {name}[l];"

        self._each(_along(result, axis, index.shape), [index, values], finish)
        return result

    def multiply(self, left: Value, right: Value) -> Value:
        """`[batch, rows, inner]` times `[batch, inner, columns]`."""
        (batch, rows, inner), columns = left.shape, right.shape[2]
        result = self.empty((batch, rows, columns), left.shared and right.shared)
        c, a, b = (next(views_in(self.stored(value).term)) for value in (result, left, right))
        down, across = _tile(rows, columns, self._registers)
        cells = list(product(range(down), range(across)))
        lefts = [f"V a{i} = {_read(a, f'a[{i * a.strides[1]}]')};" for i in range(down)]
        rights = [f"V b{j} = {_read(b, f'b[{j * b.strides[2]}]')};" for j in range(across)]
        # The shorter side is held in registers, and the longer passes through one.
        if down <= across:
            step = lefts + [
                rights[j] + "".join(f" c{i}_{j} += a{i} * b{j};" for i in range(down)) for j in range(across)
            ]
        else:
            step = rights + [
                lefts[i] + "".join(f" c{i}_{j} += a{i} * b{j};" for j in range(across)) for i in range(down)
            ]
        # The smaller operand is the one that is read again and again, in parts that stay in the second-level cache.
        sides = [("y", rows, down), ("x", columns, across)]
        (outer, outer_end, outer_step), (name, end, stride) = sides if rows >= columns else sides[::-1]
        part = stride * math.ceil(end / math.ceil(end * inner / LARGEST_PART) / stride)
        loops = [
            f"for (long part = 0; part < {end}; part += {part})",
            f"for (long {outer} = 0; {outer} < {outer_end}; {outer} += {outer_step})",
            f"for (long {name} = part; {name} < {end} && {name} < part + {part}; {name} += {stride})",
        ]
        # A matrix times its own transpose: each tile above the diagonal also gives the one below.
        symmetric = rows == columns and a == b._replace(strides=(b.strides[0], b.strides[2], b.strides[1]))
        lines = [
            f"for (long n = 0; n < {batch}; n++) {' '.join(loops)} {{",
            # The last tile overlaps the one before it.
            f"long i = y < {rows - down} ? y : {rows - down}, j = x < {columns - across} ? x : {columns - across};",
            f"if (j + {across} <= i) continue;" * symmetric,
            f"__auto_type a = p1 + n * {a.strides[0]} + i * {a.strides[1]};",
            f"__auto_type b = p2 + n * {b.strides[0]} + j * {b.strides[2]};",
            f"__auto_type c = p0 + (n * {rows} + i) * {columns} + j;",
            "V " + ", ".join(f"c{i}_{j} = {{0}}" for i, j in cells) + ";",
            f"for (long k = 0; k < {inner}; k++, a += {a.strides[2]}, b += {b.strides[1]}) {{",
            *step,
            "}",
            *(_write(c, f"c[{i * columns + j}]", f"c{i}_{j}") for i, j in cells),
            f"c = p0 + (n * {rows} + j) * {columns} + i;" * symmetric,
            *(_write(c, f"c[{j * columns + i}]", f"c{i}_{j}") for i, j in cells if symmetric),
            "}",
        ]
        self._run([c, a, b], "\n".join(lines))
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
                taken[buffer], size = (start, start + length), max(size, start + length)
                buffer.address = f"({'float' if buffer.shared else 'V'} *)(work + {start})"
            taken = {buffer: place for buffer, place in taken.items() if last[buffer] > time}
        return size


def _along(table: Value, axis: int, shape: Shape) -> Value:
    """The start of `table`'s rows along `axis`, for each position in `shape`."""
    (view,) = views_in(table.term)
    strides = tuple(stride * (index != axis and shape[index] != 1) for index, stride in enumerate(view.strides))
    return Value(shape, view._replace(strides=strides))

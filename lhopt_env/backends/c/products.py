"""The C for a sum of products, of matrices or of a convolution, which goes over its result in tiles of registers."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from lhopt_env.backends.c.values import Value

# Vectors of one operand that a product goes over repeatedly.
LARGEST_PART = 4096


class Indexed(NamedTuple):
    value: Value
    positions: Sequence[str]
    """C for the position along each axis. It is a letter, or else a formula that may fall outside and then reads 0."""


def _tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The block of a product to keep in registers. A step along it takes as long as its products or its loads."""

    def cost(tile: tuple[int, int]) -> float:
        down, across = tile
        return math.ceil(rows / down) * math.ceil(columns / across) * (max(down * across, 8) + 0.7 * (down + across))

    tiles = product(range(1, min(rows, 8) + 1), range(1, min(columns, 8) + 1))
    return min((tile for tile in tiles if math.prod(tile) + min(tile) + 1 <= registers), key=cost)


def product_code(operands: Sequence[Indexed], template: str, registers: int) -> str:
    """`operands` are the result, the two factors, and any others that `template` combines with their sum, `{0}`.

    The result's rows `r` are the left factor's and its columns `c` the right's. `k` is summed, as are `i` and `j`.
    """
    views = [each.value.view for each in operands]
    lengths = {text: length for value, index in operands for text, length in zip(index, value.shape, strict=True)}
    strides = [dict(zip(each.positions, each.value.view.strides, strict=True)) for each in operands]
    rows, columns = lengths["r"], lengths["c"]
    down, across = _tile(rows, columns, registers)
    cells = list(product(range(down), range(across)))

    def loops(letters: str) -> str:
        return "".join(f"for (long {x} = 0; {x} < {lengths[x]}; {x}++) " for x in letters if x in lengths)

    def inside(letter: str) -> str:
        return "".join(f"if ((unsigned long)({x}) < {end}) " for x, end in lengths.items() if letter in x != letter)

    def point(*which: int) -> str:
        offsets = {n: "".join(f" + ({text}) * {stride}" for text, stride in strides[n].items()) for n in which}
        return " ".join(f"__auto_type q{n} = p{n}{offset};" for n, offset in offsets.items())

    def element(which: int, row: int, column: int) -> str:
        return f"q{which}[{row * strides[which].get('r', 0) + column * strides[which].get('c', 0)}]"

    def finish(total: str, row: int, column: int) -> str:
        others = (view.read(element(which, row, column)) for which, view in enumerate(views[3:], 3))
        return views[0].write(element(0, row, column), f"({template.format(total, *others)})")

    lefts = {f"a{i}": views[1].read(element(1, i, 0)) for i in range(down)}
    rights = {f"b{j}": views[2].read(element(2, 0, j)) for j in range(across)}
    # The shorter side is held in registers, and the longer passes through one.
    held, passing = sorted((lefts, rights), key=len)
    step = [f"V {name} = in_register({text});" for name, text in held.items()]
    for name, text in passing.items():
        step += [f"V {name} = in_register({text});", *(f"{min(name, x)}{max(name, x)} += {name} * {x};" for x in held)]
    # The smaller operand is the one that is read again and again, in parts that stay in the second-level cache.
    sides = [("row", rows, down), ("column", columns, across)]
    (outer, outer_end, outer_step), (name, end, stride) = sides if rows >= columns else sides[::-1]
    depth = math.prod(lengths.get(letter, 1) for letter in "ijk")
    part = stride * math.ceil(end / math.ceil(end * depth / LARGEST_PART) / stride)
    # A matrix times its own transpose: each tile above the diagonal also gives the one below.
    transposed = {text.replace("r", "c"): stride for text, stride in strides[1].items()}
    symmetric = rows == columns and views[1][:2] == views[2][:2] and transposed == strides[2]
    outputs = point(0, *range(3, len(views)))
    lines = [
        f"{loops('n')}for (long part = 0; part < {end}; part += {part})",
        f"for (long {outer} = 0; {outer} < {outer_end}; {outer} += {outer_step}) {loops('yx')}",
        f"for (long {name} = part; {name} < {end} && {name} < part + {part}; {name} += {stride}) {{",
        # The last tile overlaps the one before it.
        f"long r = row < {rows - down} ? row : {rows - down};",
        f"long c = column < {columns - across} ? column : {columns - across};",
        f"if (c + {across} <= r) continue;" * symmetric,
        "V " + ", ".join(f"a{i}b{j} = {{0}}" for i, j in cells) + ";",
        f"{loops('i')}{inside('i')}{loops('j')}{inside('j')}{{ long k = 0; {point(1, 2)}",
        f"for (; k < {lengths['k']}; k++, q1 += {strides[1]['k']}, q2 += {strides[2]['k']}) {{",
        *step,
        f"}} }} {{ {outputs}",
        *(finish(f"a{i}b{j}", i, j) for i, j in cells),
        "}" + f" long was = r; r = c; c = was; {outputs}" * symmetric,
        *(finish(f"a{i}b{j}", j, i) for i, j in cells if symmetric),
        "}",
    ]
    return "\n".join(lines)

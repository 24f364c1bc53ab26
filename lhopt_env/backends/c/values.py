"""A tensor of the function that is being compiled: a formula over views of memory, which is computed when needed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    size: int
    shared: bool
    """All members have the same values, so it holds floats and not vectors."""
    address: str = ""
    """In C. Those in the workspace get theirs last."""


class View(NamedTuple):
    buffer: Buffer
    offset: int
    strides: Shape

    def read(self, element: str) -> str:
        return f"splat({element})" if self.buffer.shared else element

    def write(self, element: str, name: str) -> str:
        return f"{element} = {name}{'[0]' * self.buffer.shared};"


class Formula(NamedTuple):
    """C with a `{}` field for each operand. A constant has none."""

    template: str
    operands: tuple["Formula | View", ...] = ()


def views_in(term: Formula | View) -> Iterator[View]:
    if isinstance(term, View):
        yield term
    else:
        for operand in term.operands:
            yield from views_in(operand)


def with_views(term: Formula | View, change: Callable[[View], View]) -> Formula | View:
    if isinstance(term, View):
        return change(term)
    return Formula(term.template, tuple(with_views(operand, change) for operand in term.operands))


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (length != 1) for axis, length in enumerate(shape))


class Value(NamedTuple):
    """Every view in `term` has `shape`, so a view of the value is the same view of each."""

    shape: Shape
    term: Formula | View

    @property
    def view(self) -> View:
        """Of a value that is in memory."""
        assert isinstance(self.term, View)
        return self.term

    @property
    def shared(self) -> bool:
        return all(view.buffer.shared for view in views_in(self.term))

    @property
    def is_free(self) -> bool:
        """Whether reading it takes no arithmetic."""
        return isinstance(self.term, View) or not any(views_in(self.term))

    def viewed(self, function: Callable[[Tensor], Tensor]) -> "Value":
        """torch works out the strides, on tensors that have no memory."""
        nothing = torch.empty(2**40, device="meta")

        def change(view: View) -> View:
            result = function(nothing.as_strided(self.shape, view.strides, view.offset))
            strides = tuple(
                stride * (length != 1) for stride, length in zip(result.stride(), result.shape, strict=True)
            )
            return View(view.buffer, int(result.storage_offset()), strides)

        shape = function(nothing.as_strided(self.shape, contiguous_strides(self.shape))).shape
        return Value(tuple(shape), with_views(self.term, change))


def literal(number: float) -> str:
    number = float(torch.tensor(number, dtype=torch.float32))
    text = f"{number.hex()}f" if math.isfinite(number) else {"inf": "INF", "-inf": "-INF"}.get(str(number), "INF - INF")
    return f"splat({text})"


def constant(number: float, shape: Shape = ()) -> Value:
    return Value(shape, Formula(literal(number)))


def whole(buffer: Buffer, shape: Shape) -> Value:
    return Value(shape, View(buffer, 0, contiguous_strides(shape)))


def spell(term: Formula | View, names: dict[Formula | View, str], lines: list[str]) -> str:
    """Adds the C that computes `term` to `lines`, and returns its name. `names` begins with one for each view."""
    if term not in names:
        assert isinstance(term, Formula)
        text = term.template.format(*(spell(operand, names, lines) for operand in term.operands))
        names[term] = f"t{len(names)}"
        lines.append(f"V {names[term]} = {text};")
    return names[term]

"""A compiled function that treats each weight alone, or sums over them. It makes one pass along each member's row."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lhopt_env.backends.c.pointwise import POINTWISE, template_of
from lhopt_env.backends.c.translation import name_of, trace
from lhopt_env.backends.c.values import Formula, View, constant, spell
from lhopt_env.compiler.toolchain import Toolchain, Unsupported

_SOURCE = """
void run(float **p, long members, long size) {{
    {pointers}
    for (long member = 0; member < members; member++) {{
        {start}
        long at = member * size, end = at + size;
        for (; at + LANES <= end; at += LANES) {{
            const long count = LANES;
            {body}
        }}
        if (at < end) {{
            const long count = end - at;
            {body}
        }}
        {totals}
    }}
}}
"""


class RowKernel:
    """`function` takes float32 `[members, weights]` where `wide` says so, and else `[members, 1]`.

    It may change the wide ones, and return sums or norms of rows as one tensor. One kernel serves all sizes.
    """

    def __init__(self, function: Callable[..., Any], wide: Sequence[bool], tools: Toolchain) -> None:
        graph = trace(function, [torch.ones(2, 3 if each else 1, dtype=torch.float32) for each in wide]).graph
        inputs = list(graph.find_nodes(op="placeholder"))
        terms: dict[fx.Node, Formula] = {
            node: Formula(f"read_floats(p{i} + at, count)" if wide[i] else f"column{i}")
            for i, node in enumerate(inputs)
        }
        names: dict[Formula | View, str] = {}
        lines: list[str] = []
        stores: list[str] = []
        # For each node that holds sums: the C of each.
        totals: dict[fx.Node, list[str]] = {}
        sums = 0
        for node in (node for node in graph.nodes if node.op == "call_function"):
            name, sources = name_of(node), node.all_input_nodes
            if all(source in totals for source in sources) and name in ("cat", "view", "unsqueeze"):
                totals[node] = [text for source in sources for text in totals[source]]
            elif not all(source in terms for source in sources):
                raise Unsupported(f"it calls {node.target} on a sum")
            elif name in POINTWISE:
                template, operands = template_of(name, node.args, dict(node.kwargs), node.meta["val"].dtype)
                parts = (terms[each] if isinstance(each, fx.Node) else constant(each).term for each in operands)
                terms[node] = Formula(template, tuple(parts))
            elif name == "copy":
                terms[node] = terms[sources[1]]
            elif name == "copy_" and wide[position := inputs.index(sources[0])]:
                stores.append(f"write_floats(p{position} + at, {spell(terms[sources[1]], names, lines)}, count);")
            elif name == "sum" or (name == "linalg_vector_norm" and node.args[1] == 2):
                term = spell(terms[sources[0]], names, lines)
                lines.append(f"sum{sums} += first({term if name == 'sum' else f'{term} * {term}'}, count);")
                totals[node] = [f"{'' if name == 'sum' else '__builtin_sqrtf'}(total(sum{sums}))"]
                sums += 1
            else:
                raise Unsupported(f"it calls {node.target}")
        result = next(iter(graph.output_node().all_input_nodes), None)
        given = totals[result] if result else []
        self._shape = result.meta["val"].shape[1:] if result else None
        written = (f"p[{len(wide)}][member * {len(given)} + {index}] = {text};" for index, text in enumerate(given))
        columns = [f"V column{index} = splat(p{index}[member]);" for index, each in enumerate(wide) if not each]
        source = _SOURCE.format(
            pointers=" ".join(f"float *p{index} = p[{index}];" for index in range(len(wide))),
            start=" ".join([*columns, *(f"V sum{index} = {{0}};" for index in range(sums))]),
            body="\n".join(lines + stores),
            totals="\n".join(written),
        )
        self._pointers = ctypes.c_void_p * (len(wide) + 1)
        self._run = tools.build(source).run
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The first tensor is wide."""
        members, size = tensors[0].shape
        result = None if self._shape is None else tensors[0].new_empty((members, *self._shape))
        addresses = [tensor.data_ptr() for tensor in tensors]
        self._run(self._pointers(*addresses, None if result is None else result.data_ptr()), members, size)
        return result

"""Cuts the Python cost of a captured graph, most of whose nodes are views that do no arithmetic."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

_VIEWS = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.expand.default,
    aten.transpose.int,
    aten.t.default,
    aten.permute.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.detach.default,
    aten.alias.default,
    aten.unfold.default,
}

# The same operators through torch's direct bindings, which take half the time of `torch.ops`.
_DIRECT: dict[Any, Any] = {
    aten.bmm.default: torch.bmm,
    aten.mm.default: torch.mm,
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.mul.Scalar: torch.mul,
    aten.div.Tensor: torch.div,
    aten.sum.dim_IntList: torch.sum,
    aten.cat.default: torch.cat,
    aten.stack.default: torch.stack,
    aten.clone.default: torch.clone,
    aten.relu.default: torch.relu,
    aten.sigmoid_.default: torch.sigmoid_,
    aten.tanh_.default: torch.tanh_,
    aten.select.int: torch.select,
    aten.where.self: torch.where,
}


class _Layouts(fx.Interpreter):
    """Notes the real shape and strides of each node's result."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.found: dict[fx.Node, tuple[tuple[int, ...], tuple[int, ...]]] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, torch.Tensor):
            self.found[node] = (tuple(result.shape), result.stride())
        return result


def streamline(module: fx.GraphModule, inputs: list[torch.Tensor]) -> None:
    """Folds each chain of views into one. The graph then holds only for inputs that are laid out as `inputs` are."""
    layouts = _Layouts(module)
    layouts.run(*inputs)
    # An operator such as `transpose_` changes a node's layout after it was noted.
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in module.graph.nodes):
        return
    for node in list(module.graph.nodes):
        if node.target in _VIEWS:
            base: Any = node.args[0]
            base = base.args[0] if base.target is torch.as_strided else base
            if layouts.found[node] == layouts.found[base]:
                node.replace_all_uses_with(base)
            node.target, node.args, node.kwargs = torch.as_strided, (base, *layouts.found[node]), {}
        else:
            node.target = _DIRECT.get(node.target, node.target)

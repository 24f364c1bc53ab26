"""Turns a function of one member's tensors into a `Program`."""

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from lhopt_env.backends.c.operators import Operators
from lhopt_env.backends.c.pointwise import EXACT, POINTWISE, template_of
from lhopt_env.backends.c.program import Program
from lhopt_env.backends.c.values import Buffer, Value, constant, views_in, whole
from lhopt_env.compiler.toolchain import Unsupported

aten = torch.ops.aten

MOST_OPERANDS = 12

_VIEWS = {"permute", "t", "transpose", "squeeze", "unsqueeze", "select", "slice", "diagonal", "unfold"}
_SAME = {"clone", "alias", "detach", "lift_fresh_copy", "contiguous"}
_OPERATORS = {name for name in vars(Operators) if hasattr(aten, name) and not name.startswith("__")}
_FILLED = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}
_KNOWN = {*_VIEWS, *_SAME, *_OPERATORS, *POINTWISE, *_FILLED, "full_like"}
_DTYPES = (torch.float32, torch.int64, torch.bool)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    more = [aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.gelu, aten.leaky_relu, aten.elu]
    table: dict[Any, Any] = dict(core_aten_decompositions()) | get_decompositions(more)
    return {key: rule for key, rule in table.items() if key.__name__.partition(".")[0] not in _KNOWN}


def trace(function: Callable[..., Any], example: Sequence[Tensor]) -> fx.GraphModule:
    """A graph of few operators, of which none changes a tensor, except for a last `copy_` into an input."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            pure = torch.func.functionalize(lambda *tensors: function(*tensors))
            module = make_fx(pure, _decompositions())(*(tensor.detach().clone() for tensor in example))
    except Exception as error:
        raise Unsupported(f"tracing it failed ({type(error).__name__}: {str(error)[:200]})") from error
    module.graph.eliminate_dead_code()
    return module


def name_of(node: fx.Node) -> str:
    target: Any = node.target
    if getattr(target, "namespace", None) != "aten" or torch.Tag.nondeterministic_seeded in target.tags:
        raise Unsupported(f"it calls {target}")
    return target.__name__.partition(".")[0]


def results_of(output: fx.Node) -> list[fx.Node]:
    return [leaf for leaf in pytree.tree_leaves(output.args) if isinstance(leaf, fx.Node)]


class Translation(fx.Interpreter):
    """Nodes that depend on no input are run by torch, and become constants."""

    def __init__(self, module: fx.GraphModule, program: Program, take: Callable[[int], Value]) -> None:
        """`take` gives the input at a position, when it is first needed."""
        super().__init__(module)
        self._program, self._operators, self._take = program, Operators(program), take
        self._inputs = {node: index for index, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self.extra_traceback = False
        self.constants: list[Tensor] = []
        self.changed: dict[int, Value] = {}
        """The new values of inputs, by position."""

    def values(self) -> list[Value]:
        try:
            return [self._value(result) for result in self.run(*self._inputs, enable_io_processing=False)]
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise Unsupported(f"it calls an operator in an unusual way ({error})") from error

    def _value(self, given: Any) -> Any:
        if isinstance(given, fx.Node):
            return self._take(self._inputs[given])
        if not isinstance(given, Tensor):
            return given
        if (
            given.dtype not in _DTYPES
            or not given.numel()
            or (given.dtype == torch.int64 and given.abs().max() >= EXACT)
        ):
            raise Unsupported(f"it has a constant of {given.dtype} and shape {tuple(given.shape)}")
        if (given == given.flatten()[0]).all():
            return constant(given.flatten()[0].item(), tuple(given.shape))
        self.constants.append(given.float().contiguous())
        return whole(Buffer(given.numel(), True, f"(float *)constants[{len(self.constants) - 1}]"), tuple(given.shape))

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            return [self.env[result] for result in results_of(node)]
        if node.op != "call_function":
            return super().run_node(node)
        if node.target is operator.getitem:
            result = super().run_node(node)
        elif name_of(node) == "copy_" and node.args[0] in self._inputs:
            target, source = node.all_input_nodes[0], self._value(self.env[node.all_input_nodes[-1]])
            self.changed[self._inputs[target]] = source
            return source
        elif all(_is_constant(self.env[source]) for source in node.all_input_nodes):
            return super().run_node(node)
        else:
            result = self._translate(node)
        if isinstance(result, Value) and not result.is_free:
            # Each user would compute it again. A long formula keeps all its operands in memory.
            wasteful = _times_read(node) > 1 or len(set(views_in(result.term))) > MOST_OPERANDS
            return self._program.stored(result) if wasteful else result
        return result

    def _translate(self, node: fx.Node) -> Any:
        name, made = name_of(node), node.meta["val"]
        call: Any = node
        for tensor in made if isinstance(made, list | tuple) else [made]:
            if tensor is not None and (tensor.dtype not in _DTYPES or not tensor.numel()):
                raise Unsupported(f"{name} gives {tensor.dtype} of shape {tuple(tensor.shape)}")
        if name in _FILLED or name == "full_like":
            return torch.full(made.shape, _FILLED.get(name, call.args[-1]), dtype=made.dtype)
        arguments, keywords = fx.map_arg((call.args, call.kwargs), lambda source: self._value(self.env[source]))
        if name in _SAME:
            return arguments[0]
        if name in _VIEWS:
            return arguments[0].viewed(lambda tensor: call.target(tensor, *arguments[1:], **keywords))
        if name in POINTWISE:
            template, operands = template_of(name, arguments, keywords, made.dtype)
            return self._operators.apply(template, *operands)
        if name in ("_to_copy", "copy"):
            source = node.all_input_nodes[-1].meta["val"].dtype
            if _DTYPES.index(made.dtype) > _DTYPES.index(source):
                raise Unsupported(f"it rounds {source} to {made.dtype}")
        if name == "_to_copy":
            return arguments[0]
        if name not in _OPERATORS or node.target is aten.view.dtype:
            raise Unsupported(f"it calls {node.target}")
        return getattr(self._operators, name)(*arguments, **keywords)


def _times_read(node: fx.Node) -> float:
    """A user that takes a part, such as one step of a sequence, counts for that part."""
    parts = [user for user in node.users if user.target in (aten.select.int, aten.slice.Tensor)]
    return len(node.users) - len(parts) + sum(part.meta["val"].numel() for part in parts) / node.meta["val"].numel()


def _is_constant(value: Any) -> bool:
    return isinstance(value, Tensor) or (type(value) in (list, tuple) and all(map(_is_constant, value)))

"""Traces one member's forward and backward pass into a graph of operators, from which a stack's pass is made.

Tracing breaks layers such as `nn.GRU` into operators that `vmap` and the C compiler know, and leaves no autograd.
"""

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lhopt_env.attach.modes import in_mode
from lhopt_env.backends.base import CannotStack
from lhopt_env.optim.params import model_params
from lhopt_env.tasks.feeds import is_plain
from lhopt_env.tasks.job import compute_loss
from lhopt_env.tasks.task import Task

aten = torch.ops.aten

# The native kernel changes the running statistics without saying so, which a graph would miss.
_DECOMPOSITIONS: Any = get_decompositions([aten.native_batch_norm, aten.native_batch_norm_backward])
_ESCAPES = {"tolist", "numpy", "__array__", "item", "__bool__", "__float__", "__int__", "__index__"}


class Pass(nn.Module):
    """One member's pass as a pure function of its flat weights, its buffers and a batch.

    Frozen parameters count as buffers.
    """

    def __init__(self, task: Task, model: nn.Module, device: torch.device, join_vectors: bool) -> None:
        super().__init__()
        self.model, self._task, self._device = model, task, device
        params = [param for param in model_params(model) if param.size and param.trainable]
        trained = {param.names[0] for param in params}
        self.buffer_names = [name for name in _named_tensors(model) if name not in trained]
        self.blocks = [[param] for param in params]
        """The parameters that share each flat tensor of weights."""
        vectors = [param for param in params if param.role == "vector"]
        if join_vectors and vectors and any(param.role == "hidden" for param in params):
            self.blocks = [[param] for param in params if param.role != "vector"] + [vectors]

    def flatten(self, tensors: dict[str, Any]) -> list[Tensor]:
        """A tensor for each parameter's name, such as its gradient, in the layout of the flat weights."""
        return [torch.cat([tensors[param.names[0]].detach().flatten() for param in block]) for block in self.blocks]

    def tensors(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        """Copies of the flat weights and the buffers of a model of the same architecture."""
        every = _named_tensors(model)
        return self.flatten(every), [every[name].detach().clone() for name in self.buffer_names]

    def forward(self, batch: Any) -> Tensor:
        return compute_loss(self._task, self.model, batch, self._device)

    def _loss(self, weights: Sequence[Tensor], buffers: Sequence[Tensor], batch: Any) -> tuple[Tensor, list[Tensor]]:
        values: dict[str, Tensor] = {}
        for block, flat in zip(self.blocks, weights, strict=True):
            pieces = flat.split([param.size for param in block]) if len(block) > 1 else [flat]
            values |= {f"model.{p.names[0]}": piece.view(p.shape) for p, piece in zip(block, pieces, strict=True)}
        values |= {f"model.{name}": buffer.clone() for name, buffer in zip(self.buffer_names, buffers, strict=True)}
        loss = torch.func.functional_call(self, values, (batch,))
        return loss, [values[f"model.{name}"] for name in self.buffer_names]

    def train_step(self, weights: Sequence[Tensor], buffers: Sequence[Tensor], batch: Any) -> list[Tensor]:
        """The loss, each weight's gradient, then the buffers as the pass left them."""
        with torch.enable_grad():
            leaves = [weight.requires_grad_() for weight in weights]
            loss, after = self._loss(leaves, buffers, batch)
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return [loss, *gradients, *after]

    def evaluate(self, weights: Sequence[Tensor], buffers: Sequence[Tensor], batch: Any) -> list[Tensor]:
        # Under no_grad, attention layers take a fused path that has no member axis.
        with in_mode(self.model, False), torch.enable_grad():
            return [self._loss([weight.requires_grad_() for weight in weights], buffers, batch)[0]]


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def tensors_of(batch: Any) -> list[Tensor]:
    leaves = batch if is_plain(batch) else pytree.tree_leaves(batch)
    # A loss that differentiates by its input may have marked the task's own batch. A traced pass needs no autograd.
    return [(leaf.detach() if leaf.requires_grad else leaf).contiguous() for leaf in leaves if isinstance(leaf, Tensor)]


def _gru_cell(x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    of_x, of_hidden = F.linear(x, w_x, b_x).chunk(3, 1), F.linear(hidden, w_h, b_h).chunk(3, 1)
    reset, keep = (of_x[0] + of_hidden[0]).sigmoid(), (of_x[1] + of_hidden[1]).sigmoid()
    return torch.lerp((of_x[2] + reset * of_hidden[2]).tanh(), hidden, keep)


def _lstm_cell(x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    write, keep, new, read = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell


@cache
def unfused_recurrent() -> dict[Any, Callable[..., Any]]:
    """On a GPU these go to fused kernels even without cuDNN, which a trace does not break up nor `vmap` batch."""
    layers: Any = get_decompositions([aten.gru.input, aten.lstm.input])
    cells = {torch.gru_cell: _gru_cell, torch.lstm_cell: _lstm_cell}
    return {torch.gru: layers[aten.gru.input], torch.lstm: layers[aten.lstm.input], **cells}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the labels in Python, to check them."""
    if num_classes < 0:
        raise CannotStack("it calls one_hot without num_classes, so a shape depends on a tensor's values")
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor.unsqueeze(-1), 1)


class _Traceable(TorchFunctionMode):
    """Refuses what a graph would freeze or miss, and replaces what it cannot hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._replacements = {F.one_hot: _one_hot} | ({} if device.type == "cpu" else unfused_recurrent())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ESCAPES:
            raise CannotStack(f"it reads a tensor's value in Python ({name})")
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise CannotStack("it assigns to a tensor's data")
        return self._replacements.get(function, function)(*args, **(kwargs or {}))


@contextmanager
def unfused() -> Iterator[None]:
    """Fused kernels have no member axis, so a trace must not pick them."""
    mkldnn, cudnn = torch.backends.mkldnn.flags(enabled=False), torch.backends.cudnn.flags(enabled=False)
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH), mkldnn, cudnn:
        yield


@contextmanager
def failure_means_cannot_stack() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CannotStack:
        raise
    except Exception as error:
        # Running one by one shows the error again, with its traceback, if it was the task's own.
        line = str(error).partition("\n")[0][:200]
        raise CannotStack(f"tracing it failed ({type(error).__name__}: {line})") from error


def trace(function: Any, weights: Sequence[Tensor], buffers: Sequence[Tensor], batch: Any) -> fx.GraphModule:
    """A method of a `Pass` for one member. The graph takes the weights, the buffers and the batch's tensors, flat."""
    leaves, structure = pytree.tree_flatten(batch)
    held = len(weights) + len(buffers)

    def of_tensors(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors[held:])
        rebuilt = pytree.tree_unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)
        with _Traceable(weights[0].device):
            return function(tensors[: len(weights)], tensors[len(weights) : held], rebuilt)

    example = [tensor.detach().clone() for tensor in (*weights, *buffers, *tensors_of(batch))]
    with failure_means_cannot_stack(), unfused():
        graph = make_fx(of_tensors, _DECOMPOSITIONS)(*example)
    _check_is_pure(graph, [*example, *_named_tensors(function.__self__.model).values()])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _base(node: Any) -> fx.Node:
    """The node whose memory `node` is a view of, or writes to."""
    schema = getattr(node.target, "_schema", None)
    aliases = node.target is operator.getitem or (schema and schema.returns and schema.returns[0].alias_info)
    source = node.kwargs.get("out", node.args[0]) if aliases and node.args else None
    return _base(source) if isinstance(source, fx.Node) else node


def _check_is_pure(graph: fx.GraphModule, changing: Sequence[Tensor]) -> None:
    storages = {tensor.untyped_storage().data_ptr() for tensor in changing if tensor.numel()}
    for node in graph.graph.nodes:
        constant = getattr(graph, node.target) if node.op == "get_attr" else None
        dense = isinstance(constant, Tensor) and constant.layout == torch.strided
        if dense and constant.untyped_storage().data_ptr() in storages:  # type: ignore[union-attr]
            raise CannotStack("it reaches a parameter or a buffer by another way than its module")
        writes = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        if writes and _base(node).op in ("placeholder", "get_attr"):
            raise CannotStack("it changes its weights, its batch or a tensor outside its buffers in place")
        tags = getattr(node.target, "tags", ())
        dynamic = torch.Tag.dynamic_output_shape in tags
        if node.target is aten.index.Tensor:
            dynamic = any(index is not None and index.meta["val"].dtype == torch.bool for index in node.args[1])
        if dynamic or torch.Tag.data_dependent_output in tags:
            raise CannotStack(f"a shape or a Python number depends on a tensor's values ({node.target})")

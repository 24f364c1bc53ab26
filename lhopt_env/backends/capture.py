"""Captures a task's forward and backward pass once, as a graph that serves a whole stack of members.

The pass is first traced for one member, which breaks layers such as `nn.GRU` into operators that `vmap` knows. That
graph is compiled, or else vectorised and traced again, so that a step pays for neither autograd nor `vmap`.
"""

import logging
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lhopt_env.backends.c.kernel import Kernel, Refused
from lhopt_env.backends.c.toolchain import Toolchain, Unsupported
from lhopt_env.backends.lowering import DECOMPOSITIONS, lower
from lhopt_env.backends.streamlining import streamline
from lhopt_env.optim.params import model_params
from lhopt_env.tasks.feeds import is_plain
from lhopt_env.tasks.job import compute_loss
from lhopt_env.tasks.task import Task

_log = logging.getLogger(__name__)


class CannotStack(Exception):
    """The task's members have to run one by one. The message says why."""


class _NoEscape(TorchFunctionMode):
    """A value that leaves torch would be frozen into the graph."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in (
            "tolist",
            "numpy",
            "__array__",
            "item",
            "__bool__",
            "__float__",
            "__int__",
        ):
            raise CannotStack(f"it reads a tensor's value in Python ({function.__name__})")
        return function(*args, **(kwargs or {}))


class Pass(nn.Module):
    """One member's pass as a pure function of its flat weights, its other tensors and a batch."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, join_vectors: bool) -> None:
        super().__init__()
        self.model, self._task, self._device = model, task, device
        params = [param for param in model_params(model) if param.size and param.trainable]
        trained = {f"model.{param.names[0]}" for param in params}
        every = (*self.named_parameters(), *self.named_buffers())
        self._others = [name for name, _ in every if name not in trained]
        self.blocks = [[param] for param in params]
        """The params that share each flat tensor of weights."""
        vectors = [param for param in params if param.role == "vector"]
        if join_vectors and vectors and any(param.role == "hidden" for param in params):
            self.blocks = [[param] for param in params if param.role != "vector"] + [vectors]

    def tensors(self, model: nn.Module | None = None) -> tuple[list[Tensor], list[Tensor]]:
        """The flat weights and the other tensors of its own model, or of another of the same architecture."""
        model = self.model if model is None else model
        every = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        weights = [torch.cat([every[param.names[0]].flatten() for param in block]) for block in self.blocks]
        return weights, [every[name.removeprefix("model.")] for name in self._others]

    def other_index(self, name: str) -> int:
        return self._others.index(f"model.{name}")

    def forward(self, batch: Any) -> Tensor:
        return compute_loss(self._task, self.model, batch, self._device)

    def _loss(self, weights: Sequence[Tensor], others: Sequence[Tensor], batch: Any) -> tuple[Tensor, list[Tensor]]:
        values: dict[str, Tensor] = {}
        for block, flat in zip(self.blocks, weights, strict=True):
            pieces = flat.split([param.size for param in block]) if len(block) > 1 else [flat]
            values |= {f"model.{s.names[0]}": piece.view(s.shape) for s, piece in zip(block, pieces, strict=True)}
        values |= {name: other.clone() for name, other in zip(self._others, others, strict=True)}
        loss = torch.func.functional_call(self, values, (batch,))
        return loss, [values[name] for name in self._others]

    def train_step(self, weights: Sequence[Tensor], others: Sequence[Tensor], batch: Any) -> list[Tensor]:
        """The loss, each weight's gradient, then the other tensors as the pass left them."""
        self.model.train()
        with torch.enable_grad():
            leaves = [weight.requires_grad_() for weight in weights]
            loss, after = self._loss(leaves, others, batch)
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return [loss, *gradients, *after]

    def evaluate(self, weights: Sequence[Tensor], others: Sequence[Tensor], batch: Any) -> list[Tensor]:
        self.model.eval()
        # Under no_grad, attention layers take a fused path that has no member axis.
        with torch.enable_grad():
            return [self._loss([weight.requires_grad_() for weight in weights], others, batch)[0]]


def _python_state(task: Task, model: nn.Module) -> list[Any]:
    """The plain values that the task's code could count its calls in, or keep a random draw in."""
    holders: list[dict[Any, Any]] = [vars(module) for module in model.modules()]
    for function in (task.loss, *{type(module).forward for module in model.modules()}):
        code = getattr(function, "__code__", None)
        holders.append(getattr(getattr(function, "__self__", function), "__dict__", {}))
        if code is not None:
            holders.append({name: function.__globals__.get(name) for name in code.co_names})
            holders.append(dict(enumerate(cell.cell_contents for cell in function.__closure__ or ())))

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return None if value.requires_grad else repr(value.detach().sum())
        if isinstance(value, list | dict):
            items = value.values() if isinstance(value, dict) else value
            return len(value), [item for item in items if isinstance(item, int)] if len(value) < 100 else None
        return value if isinstance(value, int | str) else repr(value) if isinstance(value, float) else None

    return [[plain(value) for value in holder.values()] for holder in holders]


def _generator_states() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def check_pure(task: Task, one: Pass, other: Pass, batch: Any) -> None:
    """Runs the task's own code once, so that its errors surface as they are, and checks that a graph can replace it.

    `other` was built from another seed.
    """
    if [t.shape for part in one.tensors() for t in part] != [t.shape for part in other.tensors() for t in part]:
        raise CannotStack("its architecture changes with the seed")
    before = _python_state(task, one.model), _generator_states()
    if _python_state(task, other.model) != before[0]:
        raise CannotStack("it keeps random values outside its parameters and buffers")
    loss = one(batch)
    if (_python_state(task, one.model), _generator_states()) != before:
        raise CannotStack("its Python code keeps state or draws random numbers outside torch")
    weights = [param.weight for block in one.blocks for param in block]
    if not loss.requires_grad or any(g is None for g in torch.autograd.grad(loss, weights, allow_unused=True)):
        raise CannotStack("some parameters get no gradient")


def tensors_of(batch: Any) -> list[Tensor]:
    leaves = batch if is_plain(batch) else pytree.tree_leaves(batch)
    return [leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)]


def capture(
    function: Callable[..., list[Tensor]],
    weights: list[Tensor],
    others: list[Tensor],
    batch: Any,
    stacked_batch: bool,
    same_randomness: bool,
    tools: Toolchain | None,
) -> Callable[..., list[Tensor]]:
    """`function` of a `Pass` for a stack. The result takes the weights, the others and the batch's tensors, flat."""
    leaves, structure = pytree.tree_flatten(batch)
    data = tensors_of(batch)
    held = len(weights) + len(others)

    def one_member(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors[held:])
        rebuilt = pytree.tree_unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)
        with _NoEscape():
            return function(tensors[: len(weights)], tensors[len(weights) : held], rebuilt)

    example = [t[0].clone() for t in (*weights, *others)] + [t[0] if stacked_batch else t for t in data]
    stacked = [True] * held + [stacked_batch] * len(data)
    # Fused kernels have no member axis, so the trace must not pick them.
    with _tracing(), torch.backends.mkldnn.flags(enabled=False), torch.backends.cudnn.flags(enabled=False):
        graph = make_fx(one_member, DECOMPOSITIONS)(*example)
    tensors = [*weights, *others, *data]
    if tools is not None:
        graph.graph.eliminate_dead_code()
        graph.recompile()
        try:
            kernel = Kernel(graph, example, stacked, tools)
            with torch.no_grad():
                _check_agreement([output[0] for output in kernel(*tensors)], graph(*example))
            return kernel
        except (Unsupported, Refused) as reason:
            _log.info("The pass is not compiled: %s.", reason)
    with _tracing(), torch.no_grad():
        lower(graph)
        axes = tuple(0 if each else None for each in stacked)
        every = torch.vmap(_pruned(graph), axes, randomness="same" if same_randomness else "different")
        vectorised = make_fx(lambda *given: [t.contiguous() for t in every(*given)])(*tensors)
        streamline(_pruned(vectorised), tensors)
    return _pruned(vectorised).forward


def _check_agreement(ours: Sequence[Tensor], torchs: Sequence[Tensor]) -> None:
    """Users' models combine operators in ways that no test has, so each compiled pass is tried against torch's once."""
    errors = torch.tensor([(a.double() - b.double()).norm() for a, b in zip(ours, torchs, strict=True)])
    sizes = torch.tensor([output.double().norm() for output in torchs])
    # A gradient that is zero in theory is all rounding error.
    if (~(errors <= 1e-2 * sizes + 1e-5 * sizes.max()) & sizes.isfinite().all()).any():
        raise Unsupported("its results differ from torch's")


@contextmanager
def _tracing() -> Iterator[None]:
    try:
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.simplefilter("ignore")
            yield
    except CannotStack:
        raise
    except Exception as error:
        # Running one by one shows the error again, with its traceback, if it was the task's own.
        raise CannotStack(
            f"tracing it failed ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})"
        ) from error


def _pruned(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        # The example values would keep every intermediate tensor's description alive.
        node.meta.clear()
    module.recompile()
    return module

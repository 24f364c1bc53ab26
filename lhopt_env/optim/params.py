"""The optimiser's view of a model: its parameters, each with a role."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.names import unknown
from lhopt_env.observers.shards import Shard, is_sharded
from lhopt_env.policy.settings import ROLES, TENSOR_SCOPE

Gradients = Sequence[Tensor | None]
"""One for each parameter."""
# Stands for the size of weights that all start at zero.
USUAL_RMS = 0.1
# The usual size of a vector or a table: between that of a bias and that of a gain.
UNSUMMED_RMS = 0.3
# Where embeddings stand in, they count as if they began at this RMS or more. No sum over inputs keeps them small.
SMALLEST_TABLE = 0.07
# A convolution's kernel is shorter than this, and an expert's matrix is not.
SMALLEST_EXPERT = 16
_HEAD = re.compile(r"(module\.)*\w*(heads?|classifier)(\.\w+)?\.weight")


@dataclass(eq=False)
class Param:
    """One parameter of every member."""

    weight: Tensor
    """In a run of one member the parameter, or this rank's piece of it. Else `[members, weights]`."""
    shape: tuple[int, ...]
    """One member's shape."""
    role: str
    names: tuple[str, ...] = ()
    """Its paths in the model; a shared parameter has several."""
    lr: float | None = None
    """A starting rate of its own."""
    weight_decay: float | None = None
    """A weight decay of its own, which no action moves."""
    exact_decay: bool = False
    """Whether the user set its decay. That then reaches idle weights too, as it does in torch."""
    decays: bool = True
    """Whether the weight decay of its group reaches it."""
    trainable: bool = True
    state: dict[str, Tensor] = field(default_factory=dict)
    shard: Shard | None = None
    matrices: int = 1
    """More than one for a stack of matrices, such as `[experts, in, out]`."""
    whitened: bool | None = None
    """Whether Shampoo whitens it, where that does not follow from its shape."""
    sparse: bool = False
    """Whether only the rows that have a gradient are updated."""
    stride: int = 1
    """The statistics read every so many of its weights."""
    has_path: bool = False
    """Whether they follow its net moves."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns, with a convolution kernel flattened per output channel."""
        rows = next((length for length in self.shape[self.matrices > 1 :] if length > 1), 1)
        return rows, self.size // rows // self.matrices

    @cached_property
    def stacks_with(self) -> tuple[Any, ...]:
        """Parameters that agree in this can be stacked."""
        return self.shape, self.matrices, self.shard and self.shard.layout

    @property
    def sketch_scale(self) -> float:
        """The weights that each value of a sketch stands for."""
        return 1 if self.stride == 1 else self.size / -(-self.size // self.stride)

    @property
    def usual_rms(self) -> float:
        """For its shape: 1 / sqrt(fan-in) keeps a layer's output as large as its input. Others sum over nothing.

        That includes a tensor which is broadcast over the batch, such as a `[1, channels, height, width]` grid.
        """
        summed = self.role in ("hidden", "head") and not (len(self.shape) > 2 and self.shape[0] == 1)
        return max(1, self.matrix[1]) ** -0.5 if summed else UNSUMMED_RMS

    @property
    def pieces(self) -> int:
        """How many ranks each hold a part of it."""
        return self.shard.pieces if self.shard else 1

    @property
    def is_float(self) -> bool:
        """A quantised parameter is not, and is left alone."""
        return _is_float(self.weight)

    @property
    def module(self) -> str:
        return self.names[0].rpartition(".")[0]

    def whole(self) -> Tensor:
        """The weights of all shards. Every rank must call."""
        return self.weight if self.shard is None else self.shard.whole(self.weight)


def _is_float(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


def _as_real(parameter: Tensor) -> Tensor:
    """A complex parameter is optimised as its real and imaginary parts."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter


def own_values(parameter: Tensor, shard: Shard | None) -> Tensor:
    """The real numbers that this rank stores of a parameter, not copied."""
    return _as_real(parameter) if shard is None else shard.own(_as_real(parameter))


def make_param(parameter: Tensor, role: str, names: tuple[str, ...], module: nn.Module | None = None) -> Param:
    real = _as_real(parameter)
    shard = Shard(real) if is_sharded(real) else None
    param = Param(
        own_values(parameter, shard), tuple(real.shape), role, names, trainable=parameter.requires_grad, shard=shard
    )
    is_kernel = hasattr(module, "kernel_size")
    if real.ndim == 3 and role != "vector" and not is_kernel and len(real) and min(real.shape[1:]) >= SMALLEST_EXPERT:
        param.matrices = len(real)
    return param


def real_gradient(parameter: Tensor) -> Tensor | None:
    """The parameter's gradient as a real tensor, if it has one. A sparse one has each index once."""
    gradient = parameter.grad
    if gradient is None or gradient.numel() == 0:
        return None
    if gradient.is_complex():
        return torch.view_as_real(gradient.to_dense().resolve_conj())
    if gradient.is_sparse:
        return gradient.coalesce()
    return gradient


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and parameter.numel() > max(parameter.shape) and not parameter.is_complex()


def model_params(model: nn.Module) -> list[Param]:
    """The model's parameters in the order of `model.parameters()`. A tied embedding and head count as an embedding."""
    names: dict[Tensor, list[str]] = {}
    tables: set[Tensor] = set()
    owners: dict[Tensor, nn.Module] = {}
    last = named = None
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            names.setdefault(parameter, []).append(f"{path}.{name}" if path else name)
            owners.setdefault(parameter, module)
            if not _is_float(parameter):
                continue
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in name:
                tables.add(parameter)
            elif parameter.ndim > 1:
                last = parameter
                named = parameter if path.rpartition(".")[2] in ("head", "lm_head", "classifier") else named
    last = last if named is None else named
    # A framework's module may hold the whole network under one name.
    tops = {paths[0][: paths[0].find(".") + 1] for paths in names.values()}
    wrapper = tops.pop() if len(tops) == 1 else ""
    params = []
    for parameter, paths in names.items():
        if parameter.ndim < 2 or not _is_float(parameter):
            role = "vector"
        elif parameter in tables:
            role = "embedding"
        elif parameter is last or any(_HEAD.fullmatch(plain_path(p)) for p in (paths[0], paths[0][len(wrapper) :])):
            role = "head"
        else:
            role = "hidden" if _is_matrix(parameter) else "vector"
        params.append(make_param(parameter, role, tuple(paths), owners[parameter]))
    return params


def guess_role(parameter: Tensor, last: bool) -> str:
    """The role of a parameter whose module is not known. `last` says that no matrix follows it."""
    if not _is_float(parameter):
        return "vector"
    if parameter.ndim > 1 and last:
        return "head"
    if not _is_matrix(parameter):
        return "vector"
    if parameter.ndim == 2:
        rows, columns = parameter.shape
        has_vocabulary = rows >= 4096 and rows > 8 * columns
        # nn.Embedding starts at unit variance, and no layer that sums over its inputs does.
        values = parameter.detach().full_tensor() if is_sharded(parameter) else parameter.detach()  # type: ignore[attr-defined]
        if has_vocabulary or (columns >= 8 and 0.85 < float(values.float().std()) < 1.15):
            return "embedding"
    return "hidden"


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def plain_path(path: str) -> str:
    """A path without what compiling and activation checkpointing add to it."""
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def in_module(path: str, module: str) -> bool:
    return path == module or path.startswith(f"{module}.")


def membership(params: Sequence[Param], scope: str | None) -> np.ndarray:
    """`[params]`: which params lie in a scope. A role may be empty; a module must exist."""
    if scope in (None, "all"):
        return np.ones(len(params), dtype=bool)
    if row := TENSOR_SCOPE.fullmatch(str(scope)):
        learning = np.array([param.trainable and param.size > 0 for param in params])
        return learning & (learning.cumsum() == int(row[1]) + 1)
    if scope in ROLES:
        return np.array([param.role == scope for param in params], dtype=bool)
    inside = np.array([any(in_module(name, str(scope)) for name in param.names) for param in params], dtype=bool)
    if not inside.any():
        paths = [name.split(".") for param in params for name in param.names]
        modules = {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}
        raise unknown("scope", scope, {"all", *ROLES, *modules})
    return inside


def trainable_matrices(params: Sequence[Param]) -> int:
    """A measure of depth. A table of one column is a bias, and does not count."""
    return sum(param.trainable and param.role != "vector" and param.matrix[1] > 1 for param in params)


def trainable_size(params: Sequence[Param]) -> int:
    return max(1, sum(param.size for param in params if param.trainable))


def squared_norms(params: Sequence[Param], members: int) -> np.ndarray:
    """`[members, params]`, and zero where that is not finite."""
    squares = np.zeros((members, len(params)))
    for index, param in enumerate(params):
        if param.size and param.is_float:
            weights = param.whole().detach().reshape(members, -1)
            precise = torch.promote_types(weights.dtype, torch.float32)
            squares[:, index] = torch.linalg.vector_norm(weights, dim=1, dtype=precise).cpu().double().numpy() ** 2
    return np.nan_to_num(squares, nan=0, posinf=0)


def typical(values: np.ndarray, sizes: np.ndarray, otherwise: float) -> np.ndarray:
    """The geometric mean of the positive entries of `[members, params]`, weighted by `[params]`."""
    counts = sizes * (values > 0)
    logs = (counts * np.log(np.where(values > 0, values, 1))).sum(1) / np.maximum(counts.sum(1), 1)
    return np.where(counts.any(1), np.exp(logs), otherwise)


def telling_sizes(params: Sequence[Param], rms: np.ndarray) -> np.ndarray:
    """`[params]`: the sizes of those whose RMS tells the model's unit, and zero for the others."""
    roles = (membership(params, role) for role in ("hidden", "head"))
    telling = next((inside for inside in roles if rms[:, inside].any()), membership(params, None))
    return telling * np.array([param.size for param in params], dtype=float)

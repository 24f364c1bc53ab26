"""The optimiser's view of a model: one param per parameter, each with a role."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.names import unknown
from lhopt_env.observers.shards import Shard, is_sharded
from lhopt_env.policy.settings import ROLES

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
    trainable: bool = True
    state: dict[str, Tensor] = field(default_factory=dict)
    shard: Shard | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns, with a convolution kernel flattened per output channel."""
        rows = next((length for length in self.shape if length > 1), 1)
        return rows, self.size // rows


def _as_real(parameter: Tensor) -> Tensor:
    """A complex parameter is optimised as its real and imaginary parts."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter


def own_values(parameter: Tensor, shard: Shard | None) -> Tensor:
    """The real numbers that this rank stores of a parameter, not copied."""
    return _as_real(parameter) if shard is None else shard.own(_as_real(parameter))


def make_param(parameter: Tensor, role: str, names: tuple[str, ...]) -> Param:
    real = _as_real(parameter)
    shard = Shard(real) if is_sharded(real) else None
    return Param(
        own_values(parameter, shard), tuple(real.shape), role, names, trainable=parameter.requires_grad, shard=shard
    )


def real_gradient(parameter: Tensor) -> Tensor | None:
    """The parameter's gradient as a dense, real tensor, if it has one."""
    gradient = parameter.grad
    if gradient is None or gradient.numel() == 0:
        return None
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and parameter.numel() > max(parameter.shape) and not parameter.is_complex()


def model_params(model: nn.Module) -> list[Param]:
    """The model's parameters in the order of `model.parameters()`. A tied embedding and head count as an embedding."""
    names: dict[Tensor, list[str]] = {}
    tables: set[Tensor] = set()
    last = named = None
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            names.setdefault(parameter, []).append(f"{path}.{name}" if path else name)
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
        if parameter.ndim < 2:
            role = "vector"
        elif parameter in tables:
            role = "embedding"
        elif parameter is last or any(_HEAD.fullmatch(plain_path(p)) for p in (paths[0], paths[0][len(wrapper) :])):
            role = "head"
        else:
            role = "hidden" if _is_matrix(parameter) else "vector"
        params.append(make_param(parameter, role, tuple(paths)))
    return params


def guess_role(parameter: Tensor, last: bool) -> str:
    """The role of a parameter whose module is not known. `last` says that no matrix follows it."""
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
    if scope in ROLES:
        return np.array([param.role == scope for param in params], dtype=bool)
    inside = np.array([any(in_module(name, str(scope)) for name in param.names) for param in params], dtype=bool)
    if not inside.any():
        paths = [name.split(".") for param in params for name in param.names]
        modules = {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}
        raise unknown("scope", scope, {"all", *ROLES, *modules})
    return inside

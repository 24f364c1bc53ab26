"""The optimiser's view of a model: one slot per parameter, each with a role."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.names import unknown

ROLES = ("hidden", "embedding", "head", "vector")


@dataclass(eq=False)
class Slot:
    """One parameter of every member."""

    weight: Tensor
    """The parameter itself in a run of one member, else `[members, weights]`."""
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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns, with a convolution kernel flattened per output channel."""
        rows = next((length for length in self.shape if length > 1), 1)
        return rows, self.size // rows


def make_slot(parameter: Tensor, role: str, names: tuple[str, ...]) -> Slot:
    """A complex parameter is optimised as its real and imaginary parts."""
    weight = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter
    return Slot(weight, tuple(weight.shape), role, names, trainable=parameter.requires_grad)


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


def model_slots(model: nn.Module) -> list[Slot]:
    """The model's parameters in the order of `model.parameters()`. A tied embedding and head count as an embedding."""
    names: dict[Tensor, list[str]] = {}
    tables: set[Tensor] = set()
    last = None
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            names.setdefault(parameter, []).append(f"{path}.{name}" if path else name)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in name:
                tables.add(parameter)
            elif parameter.ndim > 1:
                last = parameter
    slots = []
    for parameter, paths in names.items():
        if parameter.ndim < 2:
            role = "vector"
        elif parameter in tables:
            role = "embedding"
        elif parameter is last or re.fullmatch(
            r"(module\.|_orig_mod\.)*\w*(heads?|classifier)(\.\w+)?\.weight", paths[0]
        ):
            role = "head"
        else:
            role = "hidden" if _is_matrix(parameter) else "vector"
        slots.append(make_slot(parameter, role, tuple(paths)))
    return slots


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
        if has_vocabulary or (columns >= 8 and 0.85 < float(parameter.detach().float().std()) < 1.15):
            return "embedding"
    return "hidden"


def in_module(path: str, module: str) -> bool:
    return path == module or path.startswith(f"{module}.")


def membership(slots: Sequence[Slot], scope: str | None) -> np.ndarray:
    """`[slots]`: which slots lie in a scope. A role may be empty; a module must exist."""
    if scope in (None, "all"):
        return np.ones(len(slots), dtype=bool)
    if scope in ROLES:
        return np.array([slot.role == scope for slot in slots], dtype=bool)
    inside = np.array([any(in_module(name, str(scope)) for name in slot.names) for slot in slots], dtype=bool)
    if not inside.any():
        paths = [name.split(".") for slot in slots for name in slot.names]
        modules = {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}
        raise unknown("scope", scope, {"all", *ROLES, *modules})
    return inside

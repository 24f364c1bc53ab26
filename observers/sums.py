"""The sums from which every scalar statistic is built.

They add up over tensors and over shards, so a scope's sums are the sums of its tensors' and nothing is concatenated.
g is the gradient before clipping and p the one before it. m is the bias-corrected momentum and u the step direction,
both from before g entered them. w is the weights.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Sums(NamedTuple):
    """Each is `[members, scopes]`, added over the sampled steps. Two letters name a dot product."""

    size: np.ndarray
    gg: np.ndarray
    pp: np.ndarray
    gp: np.ndarray
    mm: np.ndarray
    gm: np.ndarray
    uu: np.ndarray
    gu: np.ndarray
    ww: np.ndarray
    gw: np.ndarray
    g_second: np.ndarray
    """`gg` in the loss's own unit."""
    # These cost a pass each, and are zero unless a tracker needs them.
    u_abs: np.ndarray
    varying: np.ndarray
    g_sixth: np.ndarray


# The power of the gradient's unit in each sum that is kept relative to that unit.
_DEGREES = np.array([{"gg": 2, "pp": 2, "gp": 2, "mm": 2, "gm": 2, "gu": 1, "gw": 1}.get(f, 0) for f in Sums._fields])


_OPTIONAL = ("u_abs", "varying", "g_sixth")


@dataclass(frozen=True)
class DotProducts:
    """From `[rows, weights]` tensors to `[rows, pairs]`."""

    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def named(cls, names: Sequence[str], letters: str) -> "DotProducts":
        """Each name is two of the `letters`, which stand for the tensors."""
        return cls(tuple((letters.index(name[0]), letters.index(name[1])) for name in names))

    def __call__(self, *tensors: Tensor) -> Tensor:
        if len(tensors[0]) == 1:
            # torch.dot needs no temporary of the tensor's size.
            rows = [tensor[0] for tensor in tensors]
            return torch.stack([torch.dot(rows[a], rows[b]) for a, b in self.pairs])[None]
        return torch.stack([torch.linalg.vecdot(tensors[a], tensors[b]) for a, b in self.pairs], dim=1)


dot_products = DotProducts.named(Sums._fields[1:10], "gpmuw")


def _sixth_norms(g: Tensor) -> Tensor:
    """`[rows, 1]`. Sixth powers leave the range of float32, and not every device has float64."""
    unit = g.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(g.dtype).tiny) if g.numel() else 1
    return torch.linalg.vector_norm(g / unit, 6, dim=1, keepdim=True) * unit


def optional_sums(five: Sequence[Tensor], needs: Collection[str], variance_threshold: float) -> list[Tensor]:
    """`[rows, 1]` for each of the sums that are only taken on request."""
    g, p, _, u, _ = five
    optional = {
        "u_abs": lambda: u.abs().sum(1, keepdim=True),
        "varying": lambda: ((g - p).square() > 2 * variance_threshold).sum(1, keepdim=True),
        "g_sixth": lambda: _sixth_norms(g),
    }
    return [optional[name]().to(g.dtype) for name in _OPTIONAL if name in needs]


def arrange(measured: np.ndarray, sizes: Sequence[int] | np.ndarray, needs: Collection[str]) -> np.ndarray:
    """`dot_products` and `optional_sums` side by side, as `[members, tensors, ...]`, to `[members, tensors, sums]`."""
    sums = np.zeros((*measured.shape[:2], len(Sums._fields)))
    sums[..., 0] = sizes
    sums[..., 1:10], sums[..., Sums._fields.index("g_second")] = measured[..., :9], measured[..., 0]
    for place, name in enumerate(filter(needs.__contains__, _OPTIONAL), 9):
        sums[..., Sums._fields.index(name)] = measured[..., place].astype(float) ** (6 if name == "g_sixth" else 1)
    return sums


def in_units_of(gradient_norm: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Divides the gradients in `[members, tensors, sums]` by `[members]`, so that no step outweighs the others."""
    return sums / gradient_norm[:, None, None] ** _DEGREES


def by_scope(sums: np.ndarray, membership: np.ndarray) -> Sums:
    """Adds `[members, tensors, sums]` over the tensors of each scope; `membership` is `[tensors, scopes]`."""
    return Sums(*(sums.transpose(2, 0, 1) @ membership))

"""The sums from which every scalar statistic is built.

They add up over tensors and over shards, so a scope's sums are the sums of its tensors' and nothing is concatenated.
g is the gradient before clipping and p the one before it. m is the bias-corrected momentum and u the step direction,
both from before g entered them. w is the weights.
"""

from collections.abc import Collection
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
    # These cost a pass each, and are zero unless a tracker needs them.
    u_abs: np.ndarray
    varying: np.ndarray
    g_second: np.ndarray
    g_sixth: np.ndarray


# The power of the gradient's unit in each sum that is kept relative to that unit.
_DEGREES = np.array([{"gg": 2, "pp": 2, "gp": 2, "mm": 2, "gm": 2, "gu": 1, "gw": 1}.get(f, 0) for f in Sums._fields])


def dot(a: Tensor, b: Tensor) -> Tensor:
    """`[members, weights]` twice, to `[members]`."""
    if len(a) == 1:
        # Needs no temporary of the tensor's size.
        return torch.dot(a[0], b[0])[None]
    return torch.linalg.vecdot(a, b)


def measure(
    g: Tensor, p: Tensor, m: Tensor, u: Tensor, w: Tensor, needs: Collection[str] = (), variance_threshold: float = 0.0
) -> Tensor:
    """The sums of one tensor at one step: five of `[members, weights]` to `[members, sums]`."""
    pairs = ((g, g), (p, p), (g, p), (m, m), (g, m), (u, u), (g, u), (w, w), (g, w))
    dots = [dot(a, b) for a, b in pairs]
    zero = torch.zeros_like(dots[0])
    optional = [
        u.abs().sum(1) if "u_abs" in needs else zero,
        ((g - p).square() > 2 * variance_threshold).sum(1) if "varying" in needs else zero,
        dots[0],
        g.double().pow(6).sum(1) if "g_sixth" in needs else zero,
    ]
    return torch.stack([zero + g.shape[1], *dots, *optional], dim=1)


def in_units_of(gradient_norm: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Divides the gradients in `[members, tensors, sums]` by `[members]`, so that no step outweighs the others."""
    return sums / gradient_norm[:, None, None] ** _DEGREES


def by_scope(sums: np.ndarray, membership: np.ndarray) -> Sums:
    """Adds `[members, tensors, sums]` over the tensors of each scope; `membership` is `[tensors, scopes]`."""
    return Sums(*(sums.transpose(2, 0, 1) @ membership))

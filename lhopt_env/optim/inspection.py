"""What the starting weights say about a run: their unit, and whether they have been trained already."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.params import Param

# Stands for the size of weights that all start at zero.
USUAL_RMS = 0.1
# Random matrices have a structure of 1. The pretrained MiniLM measures 1.9.
TRAINED_STRUCTURE = 1.2
# The ceiling on a pretrained model's rate is this times RMS(w) / sqrt(width). More learns faster, and forgets more.
CEILING = 0.08
# A longer run has time to go slowly, and more steps in which to forget. Its ceiling falls with the fourth root.
SHORT_RUN = 100
# A matrix this close to 1, or all zero, may not have been trained at all.
FRESH_STRUCTURE = 1.03
# In a small one, chance gives a standard deviation of 2 / (rows + columns). This many of them still count as close.
FRESH_DEVIATIONS = 3
# A low-rank adapter is at least this many times as long as it is wide.
ADAPTER_SHAPE = 8
# Multiples of that ceiling at which a role starts: where it is trained, and where it is fresh. A rare word's row takes
# full steps on few examples. A new head or adapter has nothing to forget, but can still drown what lies below it.
_STARTS = {"hidden": (1, 8), "embedding": (0.25, 1), "head": (0.25, 32), "vector": (1, 1)}
FRESH_HEADROOM = 4
# In units of its own RMS, a fresh matrix starts no higher than a run from scratch goes. The trained ones may be larger.
FRESH_RATE = 0.25


class Inspection(NamedTuple):
    ww: np.ndarray
    """`[members, params]`: the sum of squared weights."""
    unit: np.ndarray
    """`[members]`: the typical RMS of a hidden matrix."""
    structure: np.ndarray
    """`[members]`: the typical structure of a hidden matrix."""
    ceiling: np.ndarray
    """`[members]`: the highest rate that is safe for a pretrained matrix; zero if the model is not pretrained."""
    fresh: np.ndarray
    """`[members, params]`: the matrices that have not been trained."""
    multiple: np.ndarray
    """`[members, params]`: of the rate, in a pretrained model. Else 1."""


def structure(matrices: torch.Tensor) -> np.ndarray:
    """`[members, rows, columns]` to `[members]`: |W W'|^2 / |W|^4, over its expectation for independent entries.

    Training concentrates a matrix on a few directions, which raises this. It has no unit.
    """
    # A corner is enough, and bounds the cost.
    corner = matrices[:, :1024, :1024].float()
    corner = corner - corner.mean((1, 2), keepdim=True)
    corner = corner / corner.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    _, rows, columns = corner.shape
    gram = corner @ corner.mT if rows < columns else corner.mT @ corner
    return gram.square().sum((1, 2)).double().cpu().numpy() * rows * columns / (rows + columns + 1)


def _typical(values: np.ndarray, sizes: np.ndarray, otherwise: float) -> np.ndarray:
    """The geometric mean of the positive entries of `[members, params]`, weighted by `[params]`."""
    counts = sizes * (values > 0)
    logs = (counts * np.log(np.where(values > 0, values, 1))).sum(1) / np.maximum(counts.sum(1), 1)
    return np.where(counts.any(1), np.exp(logs), otherwise)


def _fresh(params: Sequence[Param], structures: np.ndarray) -> np.ndarray:
    """`[members, params]`. Trained attention can look random too, so a hidden matrix must also be where new ones go."""
    roles = np.array([param.role for param in params])
    by_chance = np.array([1 + FRESH_DEVIATIONS * 2 / max(1, sum(param.matrix)) for param in params])
    random = (structures < np.maximum(FRESH_STRUCTURE, by_chance)) & (roles != "vector")
    trained_later = np.cumsum((~random & (roles == "hidden"))[:, ::-1], axis=1)[:, ::-1] > 0
    thin = np.array([max(param.matrix) >= ADAPTER_SHAPE * min(param.matrix) for param in params])
    return random & ((roles != "hidden") | thin | ~trained_later)


@torch.no_grad()
def inspect(params: Sequence[Param], members: int, budget: int) -> Inspection:
    ww, structures = np.zeros((2, members, len(params)))
    for index, param in enumerate(params):
        if param.size:
            weights = (param.weight if param.shard is None else param.shard.whole(param.weight)).reshape(members, -1)
            precise = torch.promote_types(weights.dtype, torch.float32)
            ww[:, index] = torch.linalg.vector_norm(weights, dim=1, dtype=precise).double().square().cpu().numpy()
            # In a smaller matrix chance alone can look like training.
            if param.role != "vector" and min(param.matrix) >= 2 and param.size >= 256:
                structures[:, index] = structure(weights.reshape(members, *param.matrix))
    ww = np.nan_to_num(ww, nan=0, posinf=0)
    structures = np.nan_to_num(structures)
    sizes = np.array([param.size for param in params], dtype=float)
    roles = np.array([param.role for param in params])
    rms = np.sqrt(ww / np.maximum(sizes, 1))
    telling = next((chosen for role in ("hidden", "head") if rms[:, (chosen := roles == role)].any()), sizes > 0)
    unit = _typical(rms, sizes * telling, USUAL_RMS)
    typical = _typical(structures, sizes * (roles == "hidden"), 1.0)
    width = _typical(np.array([[min(param.matrix) for param in params]]), sizes * telling, 1.0)
    pretrained = typical > TRAINED_STRUCTURE
    fresh = _fresh(params, structures)
    # A head of one row shows no structure, so it may have been trained.
    kinds = ("hidden" if param.role == "head" and min(param.matrix) < 2 else param.role for param in params)
    trained_starts, fresh_starts = np.array([_STARTS[kind] for kind in kinds]).T
    ceiling = pretrained * CEILING * unit / np.sqrt(width) * min(1, SHORT_RUN / budget) ** 0.25
    most = np.where(rms > 0, np.maximum(ratio(FRESH_RATE * rms, ceiling[:, None]), 1), np.inf)
    multiple = np.where(pretrained[:, None], np.where(fresh, np.minimum(fresh_starts, most), trained_starts), 1)
    return Inspection(ww, unit, typical, ceiling, fresh, multiple)

"""Tensor summaries at a bounded cost: exact moments, and quantiles from evenly spaced values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A quantile of this many values is within about a percentile of the truth. Sorting more is most of a sample's cost.
MOST_VALUES = 4096
_SHARES = np.array([0.5, 0.1, 0.9, 0.25, 0.75])


class Digest(NamedTuple):
    size: int
    mean: float
    variance: float
    values: np.ndarray


def digest(tensor: Tensor) -> Digest:
    flat = tensor.detach().reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    size = len(flat)
    if size <= MOST_VALUES:
        values = flat.cpu().numpy().astype(float)
        mean = values.sum() / size
        centred = values - mean
        return Digest(size, mean, centred @ centred / size, values)
    # A stride that shares a factor with the shape would meet only some of the columns.
    stride = math.ceil(size / MOST_VALUES)
    while math.gcd(stride, size) > 1:
        stride += 1
    centre = flat.mean()
    rest = flat - centre
    row = torch.cat([torch.stack([centre, rest.dot(rest)]), flat[::stride]]).cpu().numpy().astype(float)
    return Digest(size, row[0], row[1] / size, row[2:])


def summarise_digests(digests: Sequence[Digest]) -> list[float]:
    """The fields of `summaries.FIELDS`, for the values of several tensors together."""
    size = sum(part.size for part in digests)
    mean = sum(part.size * part.mean for part in digests) / size
    variance = sum(part.size * (part.variance + (part.mean - mean) ** 2) for part in digests) / size
    values = np.concatenate([part.values for part in digests])
    if len(values) == size:
        ordered, places = np.sort(values), np.arange(size, dtype=float)
    else:
        order = values.argsort()
        counts = [len(part.values) for part in digests]
        stands_for = np.repeat([part.size / len(part.values) for part in digests], counts)[order]
        ordered, places = values[order], stands_for.cumsum() - (stands_for + 1) / 2
    median, p10, p90, p25, p75 = np.interp(_SHARES * (size - 1), places, ordered)
    return [math.sqrt(size * (variance + mean**2)), mean, variance, median, p10, p90, p75 - p25]

"""The random choices, tensors and tables that the families share."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lhopt_env.tasks.families import synthetic

T = TypeVar("T")


def pick(rng: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def uniform(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.random(shape, dtype=np.float32))


def integers(rng: np.random.Generator, count: int, *shape: int) -> Tensor:
    return torch.from_numpy(rng.integers(count, size=shape))


def zipf(rng: np.random.Generator, count: int, exponent: float, *shape: int) -> Tensor:
    """Ids below `count`, whose frequencies fall as a power of their rank."""
    frequencies = np.arange(3, count + 3) ** -exponent
    return torch.from_numpy(rng.choice(count, shape, p=frequencies / frequencies.sum()))


def noise(rng: np.random.Generator, like: Tensor, low: float, high: float) -> Tensor:
    return normal(rng, *like.shape) * log_uniform(rng, low, high)


def variant(rng: np.random.Generator) -> int:
    return int(rng.integers(synthetic.VARIANTS))


def table(rng: np.random.Generator, features: int) -> tuple[Tensor, Tensor, Tensor]:
    return synthetic.table(variant(rng), features)


def noisy_values(rng: np.random.Generator, features: int, low: float, high: float) -> tuple[Tensor, Tensor]:
    """A table's inputs, and its targets with noise of a size from `low` to `high`."""
    inputs, targets, _ = table(rng, features)
    return inputs, targets + noise(rng, targets, low, high)


def noisy_labels(rng: np.random.Generator, features: int, low: float, high: float) -> tuple[Tensor, Tensor]:
    inputs, targets = noisy_values(rng, features, low, high)
    return inputs, targets.argmax(1)

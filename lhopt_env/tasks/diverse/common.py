"""The random tensors, and the two ways to make a task, that the diverse families share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks import synthetic
from lhopt_env.tasks.drawing import VALIDATION, Blueprint
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.task import Task

Loss = Callable[[Any, Any], Tensor]
STEPS = 300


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


def variant(rng: np.random.Generator) -> int:
    return int(rng.integers(synthetic.VARIANTS))


def table(rng: np.random.Generator, features: int) -> tuple[Tensor, Tensor, Tensor]:
    return synthetic.table(variant(rng), features)


class FrozenLinear(nn.Module):
    """Its weights are buffers, so that rescaling a model's start leaves them alone."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(torch.zeros(fan_out, fan_in)), nn.Buffer(torch.zeros(fan_out))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


def in_batches(
    name: str, model: Blueprint, loss: Loss, data: Sequence[Tensor], batch_size: int, held: int = VALIDATION
) -> Task:
    """Validates on the first `held` rows of `data`, and trains on the others."""
    train = Examples(tuple(tensor[held:] for tensor in data), batch_size)
    return Task(model, loss, train, held_out(*(tensor[:held] for tensor in data)), steps=STEPS, name=name)


def in_one_batch(name: str, model: Blueprint, loss: Loss, data: Sequence[Tensor], size: int) -> Task:
    """Trains on the first `size` rows of `data` at every step, and validates on the others."""
    train = Examples(tuple(tensor[:size] for tensor in data), size, shuffle=False)
    return Task(model, loss, train, held_out(*(tensor[size:] for tensor in data)), steps=STEPS, name=name)

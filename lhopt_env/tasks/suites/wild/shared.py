"""What several `wild` tasks use."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.task import Task


def generator(seed: int) -> np.random.RandomState:
    """NumPy never changes these streams. Data computed from them in float64 rounds to the same float32 on any CPU."""
    return np.random.RandomState(seed)


def recorded(values: np.ndarray) -> np.ndarray:
    """To three decimals. Of millions of float64 values, one may lie so near a float32 tie that CPUs disagree on it."""
    return values.round(3) + 0.0  # Adding zero drops the sign of a zero, which a hash of the bytes would see.


def tensor(array: np.ndarray | Tensor) -> Tensor:
    found = torch.as_tensor(array)
    return found.float() if found.is_floating_point() else found.long()


def on_rows(
    model: Callable[[], nn.Module],
    *columns: np.ndarray | Tensor,
    held: int,
    batch_size: int,
    steps: int,
    loss: Callable[[Any, Any], Tensor] = models.own_loss,
    held_batch_size: int = 1024,
) -> Task:
    """A task that validates on the first `held` rows of `columns`, and trains on the others."""
    tensors = [tensor(column) for column in columns]
    train = Examples(tuple(column[held:] for column in tensors), batch_size)
    return Task(model, loss, train, held_out(*(c[:held] for c in tensors), batch_size=held_batch_size), steps=steps)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Alpaydin and Kaynak's handwritten digits in a fixed random order: `[examples, 64]` from 0 to 1, and labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = generator(0).permutation(len(images))
    return images[order] / 16, labels[order]


def thumbnails() -> tuple[Tensor, Tensor]:
    """Fashion-MNIST at a side of 7: `[examples, 49]` whole grey levels from 0 to 255, and labels."""
    images, labels = data.fashion("train")
    sums = (4 * 255 * images).round().long().view(-1, 7, 2, 7, 2).sum((2, 4))
    return sums.flatten(1) // 16, labels

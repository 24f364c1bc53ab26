"""Built-in tasks from arrays that have a row for each example."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.models import own_loss
from lhopt_env.tasks.task import Task


def tensor(array: np.ndarray | Tensor) -> Tensor:
    found = torch.as_tensor(array).contiguous()
    return found.float() if found.is_floating_point() else found.long()


def on_rows(
    model: Callable[[], nn.Module],
    *columns: np.ndarray | Tensor,
    held: int,
    batch_size: int,
    steps: int,
    loss: Callable[[Any, Any], Tensor] = own_loss,
    held_batch_size: int = 1024,
) -> Task:
    """A task that validates on the first `held` rows of `columns`, and trains on the others."""
    tensors = [tensor(column) for column in columns]
    train = Examples(tuple(column[held:] for column in tensors), batch_size)
    return Task(model, loss, train, held_out(*(c[:held] for c in tensors), batch_size=held_batch_size), steps=steps)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Alpaydin and Kaynak's handwritten digits from scikit-learn: `[examples, 64]` from 0 to 1, and labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return images / 16, labels

"""What an inner training job is."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Task:
    """A training job.

    Attributes:
        model: Builds a new model. It is called under the run's seed.
        loss: `(model, batch) -> scalar tensor`.
        train: Batches that can be iterated again and again, such as a `DataLoader`.
        validation: Held-out batches. Without them a run is judged by its training loss.
        steps: The budget, in micro-batches.
        name: Shown in tables and plots.
        lr: The starting rate, unless the environment's `lr` setting gives one.
        fault_rate: The share of training batches that are poisoned with NaN.
        autocast: Runs the forward pass in this dtype.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    train: Iterable[Any]
    validation: Iterable[Any] | None = None
    _: KW_ONLY
    steps: int
    name: str = "task"
    lr: float | None = None
    fault_rate: float = 0.0
    autocast: torch.dtype | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TypeError(
                f"Task.model must be a function that builds a new model, not a {type(self.model).__name__}. "
                "To start from given weights, pass `lambda: copy.deepcopy(model)`."
            )
        if not callable(self.loss):
            raise TypeError(f"Task.loss must be a function (model, batch) -> scalar tensor, not {self.loss!r}.")
        if not isinstance(self.steps, Integral) or self.steps < 1:
            raise ValueError(f"Task.steps must be a whole number of at least 1, not {self.steps!r}.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"Task.lr must be positive and finite, not {self.lr!r}.")
        if not 0 <= self.fault_rate <= 1:
            raise ValueError(f"Task.fault_rate must lie between 0 and 1, not {self.fault_rate!r}.")
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"Task.autocast must be torch.bfloat16, torch.float16 or None, not {self.autocast!r}.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Gymnasium deep-copies an environment's keywords whenever its spec is read, which would copy the data set.
        return self


class DeterministicTask(Task):
    """Its loss draws no random number. That spares swapping the global generators, a tenth of a tiny job's time."""

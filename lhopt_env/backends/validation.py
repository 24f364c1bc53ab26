"""The validation batches of a stack."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from lhopt_env.backends.tracing import tensors_of
from lhopt_env.tasks.examples import as_examples
from lhopt_env.tasks.feeds import signature, stack_batches, to_device
from lhopt_env.tasks.job import batch_length, mean_over_validation, validation_batches
from lhopt_env.tasks.randomness import Purpose, Randomness
from lhopt_env.tasks.task import Task


class StackValidation:
    """All members get the same batches, unless shuffling or augmentation makes the batches depend on the seed."""

    def __init__(self, task: Task, seeds: Sequence[int], device: torch.device) -> None:
        self._task, self._device, self._seed = task, device, seeds[0]
        self._varies = len(set(seeds)) > 1 and self._depends_on_seed()

    def _batches(self, seed: int) -> Iterator[Any]:
        randomness = Randomness(seed, Purpose.VALIDATION, self._device, self._task.validation)
        batches = validation_batches(self._task)
        while True:
            with randomness:
                batch = next(batches, StopIteration)
            if batch is StopIteration:
                return
            yield to_device(batch, self._device)

    def _depends_on_seed(self) -> bool:
        if self._task.validation is None or type(self._task.validation) in (list, tuple):
            return False
        if (examples := as_examples(self._task.validation)) is not None:
            return examples.shuffle
        pairs = zip_longest(self._batches(0), self._batches(1))
        return not all(
            signature(a) == signature(b) and all(map(torch.equal, tensors_of(a), tensors_of(b))) for a, b in pairs
        )

    def first_batch(self) -> Any:
        return None if self._task.validation is None else next(self._batches(self._seed))

    def mean(self, seeds: Sequence[int], losses: Callable[..., np.ndarray]) -> np.ndarray:
        """`[members]`: the mean of `losses(batch, stacked)`, with each batch weighted by its length."""
        if not self._varies:
            return mean_over_validation(self._task, self._seed, self._device, partial(losses, stacked=False))
        total, examples = np.zeros((2, len(seeds)))
        with torch.no_grad(), Randomness(self._seed, Purpose.VALIDATION, self._device):
            for batches in zip_longest(*map(self._batches, seeds)):
                sizes = np.array([0 if batch is None else batch_length(batch) for batch in batches])
                total += np.where(sizes > 0, sizes * losses(stack_batches(list(batches)), stacked=True), 0)
                examples += sizes
        return total / examples

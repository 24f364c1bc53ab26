"""A task under one seed: its model, its batches and its losses, with no optimiser."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lhopt_env.attach.modes import evaluated, in_mode
from lhopt_env.tasks.copying import Memo, copy_model_state, copy_only
from lhopt_env.tasks.examples import as_examples
from lhopt_env.tasks.feeds import make_feed, no_batches, to_device
from lhopt_env.tasks.randomness import Purpose, Randomness, stream
from lhopt_env.tasks.task import DeterministicTask, Task


def build_model(task: Task, device: torch.device) -> nn.Module:
    model = task.model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"Task.model must return an nn.Module, not a {type(model).__name__}.")
    if not any(parameter.requires_grad and parameter.numel() for parameter in model.parameters()):
        raise ValueError(f"The model ({type(model).__name__}) has nothing to train: no parameter requires a gradient.")
    return (model if device.type == "cpu" else model.to(device)).train()


def around_loss(task: Task, randomness: Callable[[], Randomness]) -> AbstractContextManager[None]:
    return nullcontext() if isinstance(task, DeterministicTask) else randomness()


def compute_loss(task: Task, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    if task.autocast is None:
        loss = task.loss(model, batch)
    else:
        with torch.autocast(device.type, task.autocast):
            loss = task.loss(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"Task.loss must return a scalar tensor, not {got}. Reduce it, for example with .mean().")
    return loss.reshape(()) if loss.ndim else loss


def validation_batches(task: Task) -> Iterator[Any]:
    assert task.validation is not None
    empty = True
    for batch in as_examples(task.validation) or task.validation:
        empty = False
        yield batch
    if empty:
        raise no_batches("validation", task.validation)


def poisoned(batch: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda leaf: leaf * math.nan if leaf.is_floating_point() else leaf, batch)


def batch_length(batch: Any) -> int:
    return next((len(leaf) for leaf in pytree.tree_iter(batch) if torch.is_tensor(leaf) and leaf.ndim), 1)


def mean_over_validation(task: Task, seed: int, device: torch.device, loss: Callable[[Any], Any]) -> Any:
    """The mean of `loss(batch)`, with each batch weighted by its length. Every call draws the same random numbers."""

    def mean() -> Any:
        total, examples = 0.0, 0
        with around_loss(task, lambda: Randomness(seed, Purpose.VALIDATION, device, task.validation)):
            for batch in validation_batches(task):
                size = batch_length(batch)
                total, examples = total + size * loss(to_device(batch, device)), examples + size
        if examples == 0:
            raise no_batches("validation", ())
        return total / examples

    return evaluated(mean)


class Job:
    """One seeded instance of a task. Any optimiser that trains it meets the same weights, batches and faults.

    ```
    job = Job(task, seed)
    with job.randomness:
        for _ in range(task.steps):
            job.loss(job.next_batch()).backward()
            ...
    job.validate()
    ```
    """

    def __init__(self, task: Task, seed: int, device: torch.device | str = "cpu") -> None:
        self.task, self.seed, self.device = task, seed, torch.device(device)
        with (randomness := Randomness(seed, Purpose.MODEL, self.device)):
            self.model = build_model(task, self.device)
        self.randomness = around_loss(task, lambda: randomness)
        self.feed = make_feed(task.train, 1, self.device)
        self.feed.start(0, seed)
        self._faults = stream(seed, Purpose.FAULTS)
        self._faulty = False

    def __deepcopy__(self, memo: Memo) -> Self:
        twin = copy_only(self, memo, "randomness", "feed", "_faults")
        with Randomness(self.seed, Purpose.MODEL, self.device):
            twin.model = build_model(self.task, self.device)
        try:
            copy_model_state(self.model, twin.model, memo)
        except TypeError as error:
            raise TypeError(f"The model holds something that cannot be copied, so its run cannot: {error}.") from None
        return twin

    def next_batch(self) -> Any:
        batch = self.feed.draw()
        self._faulty = self.task.fault_rate > 0 and self._faults.random() < self.task.fault_rate
        return poisoned(batch) if self._faulty else batch

    def loss(self, batch: Any) -> Tensor:
        """The training loss of the batch that was drawn last."""
        loss = compute_loss(self.task, self.model, batch, self.device)
        if not loss.requires_grad:
            raise ValueError("Task.loss does not depend on any trainable parameter, so there is nothing to train.")
        # A batch of token ids cannot hold a NaN.
        return loss * math.nan if self._faulty else loss

    def validate(self) -> float:
        with in_mode(self.model, False):
            return mean_over_validation(
                self.task, self.seed, self.device, lambda b: compute_loss(self.task, self.model, b, self.device).item()
            )

"""Holds a stack's pass to plain autograd. Users' models combine operators in ways that no test has."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from lhopt_env.attach.modes import evaluated, in_mode
from lhopt_env.backends.base import CannotStack
from lhopt_env.backends.description import describe, difference
from lhopt_env.backends.tracing import Pass, failure_means_cannot_stack, unfused
from lhopt_env.tasks.job import compute_loss
from lhopt_env.tasks.randomness import Purpose, Randomness
from lhopt_env.tasks.task import Task


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], task: Task) -> bool:
    """To rounding. Results that are not finite say nothing either way."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return False
    pairs = [(a.detach().cpu().double(), b.detach().cpu().double()) for a, b in zip(found, expected, strict=True)]
    errors, sizes = torch.tensor([((a - b).norm(), b.norm()) for a, b in pairs]).T
    # A gradient that is zero in theory is all rounding error.
    limits = (2e-3 if task.autocast is None else 5e-2) * (sizes + 5e-3 * sizes.max())
    return bool((errors <= limits).all() or not sizes.isfinite().all())


def check_members(stacked: Any, graph: fx.GraphModule, tensors: list[Tensor], axes: list[Any], task: Task) -> bool:
    """Whether a stack's pass gives its first and its last member what the graph of one member does."""
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes):
        return True
    with torch.no_grad():
        found = stacked(*tensors)
        for member in (0, -1):
            own = [tensor if axis is None else tensor[member] for tensor, axis in zip(tensors, axes, strict=True)]
            with unfused():
                expected = graph(*own)
            if not agree([output[member] for output in found], expected, task):
                return False
    return True


class Example(NamedTuple):
    """What plain PyTorch gave for one pass."""

    function: Callable[..., list[Tensor]]
    batch: Any
    weights: list[Tensor]
    buffers: list[Tensor]
    expected: list[Tensor]


def _seeded(device: torch.device) -> Randomness:
    return Randomness(0, Purpose.MODEL, device)


def _generator_states() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def run_plainly(task: Task, one: Pass, model: nn.Module, batches: list[Any], held_out: Any) -> Iterator[Example]:
    """Trains `model` as a single environment would, so that the task's own errors surface as they are."""
    weights, buffers = one.tensors(model)
    device, before = weights[0].device, describe(task.loss) + describe(model)

    def validate() -> Tensor:
        with _seeded(device), unfused(), in_mode(model, False):
            return compute_loss(task, model, held_out, device).detach()

    for index, batch in enumerate(batches):
        if index == 1 and held_out is not None:
            yield Example(one.evaluate, held_out, weights, buffers, [evaluated(validate)])
        model.zero_grad()
        with _seeded(device), unfused():
            generators = _generator_states()
            loss = compute_loss(task, model, batch, device)
            if loss.requires_grad:
                loss.backward()
            if _generator_states() != generators:
                raise CannotStack("its Python code draws random numbers outside torch")
        if (after := describe(task.loss) + describe(model)) != before:
            raise CannotStack(f"its Python code keeps state in {difference(before, after)!r}")
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and weight.numel()}
        gradients = {name: weight.grad.to_dense() for name, weight in trained.items() if weight.grad is not None}
        if len(gradients) < len(trained):
            raise CannotStack("some parameters get no gradient")
        changed, buffers_after = one.tensors(model)
        if not all(map(torch.equal, changed, weights)):
            raise CannotStack("its weights change during a pass, or share memory")
        yield Example(one.train_step, batch, weights, buffers, [loss, *one.flatten(gradients), *buffers_after])
        # In place of an update, which would leave some weights as they were.
        for weight in trained.values():
            weight.detach().mul_(0.875).add_(2**-6)
        weights, buffers = [weight * 0.875 + 2**-6 for weight in weights], buffers_after


def check_example(example: Example, function: Callable[..., list[Tensor]], task: Task) -> None:
    """`function` takes the example's weights, buffers and batch."""
    weights, buffers = ([tensor.clone() for tensor in part] for part in (example.weights, example.buffers))
    with failure_means_cannot_stack(), _seeded(weights[0].device), unfused():
        found = function(weights, buffers, example.batch)
    if not agree(found, example.expected, task):
        raise CannotStack("its traced pass differs from plain autograd")

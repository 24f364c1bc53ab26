"""What the random families share: equal builders of models, and the ways to make a task of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.families import synthetic
from lhopt_env.tasks.families.samples import log_uniform
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import regression_loss
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.task import Task

Draw = Callable[[np.random.Generator], Task]
Loss = Callable[[Any, Any], Tensor]
VALIDATION = 1024
STEPS = 300
# So few passes over the data that no example is seen twice, as far as the data reaches.
FRESH = 0.1


@dataclass(frozen=True)
class Blueprint:
    """Builds a model. Blueprints that differ only in the starting weights are equal."""

    build: Callable[..., nn.Module]
    arguments: tuple[Any, ...] = ()
    scale: float = field(default=1.0, compare=False)
    weights: dict[str, Tensor] | None = field(default=None, compare=False)

    def __call__(self) -> nn.Module:
        model = self.build(*self.arguments)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim > 1:
                    parameter.mul_(self.scale)
        if self.weights is not None:
            model.load_state_dict(self.weights, strict=False)
        return model


def in_batches(model: Blueprint, loss: Loss, data: Sequence[Tensor], batch_size: int, held: int = VALIDATION) -> Task:
    return on_rows(model, *data, held=held, batch_size=batch_size, steps=STEPS, loss=loss)


def in_one_batch(model: Blueprint, loss: Loss, data: Sequence[Tensor], size: int) -> Task:
    """Trains on the first `size` rows of `data` at every step, and validates on the others."""
    train = Examples(tuple(tensor[:size] for tensor in data), size, shuffle=False)
    return Task(model, loss, train, held_out(*(tensor[size:] for tensor in data)), steps=STEPS)


def draw_task(
    rng: np.random.Generator,
    model: Blueprint,
    loss: Loss,
    tensors: tuple[Tensor, ...],
    batch_size: int,
    most_steps: int,
    validation: int = VALIDATION,
    *,
    least_steps: int = 150,
    passes: float | None = None,
) -> Task:
    """With a random length, amount of data, scale of the starting weights and starting rate."""
    steps = int(log_uniform(rng, least_steps, most_steps))
    available = len(tensors[0]) - validation
    # One task in six makes many passes over little data, and can overfit.
    epochs = passes or (log_uniform(rng, 8, 60) if rng.random() < 1 / 6 else FRESH)
    examples = int(np.clip(steps * batch_size / epochs, 4 * batch_size, available))
    return Task(
        replace(model, scale=log_uniform(rng, 0.4, 2) if rng.random() < 0.4 else 1.0),
        loss,
        Examples(tuple(tensor[validation : validation + examples] for tensor in tensors), batch_size),
        held_out(*(tensor[:validation] for tensor in tensors)),
        steps=steps,
        lr=log_uniform(rng, 5e-6, 1.0) if rng.random() < 0.5 else None,
    )


def pretrain(task: Task, seed: int, rate: float) -> dict[str, Tensor]:
    job = Job(task, seed)
    optimizer = torch.optim.AdamW(job.model.parameters(), weight_decay=0.1)
    with torch.enable_grad():
        for step in range(task.steps):
            optimizer.param_groups[0]["lr"] = rate * min(step / 20, 1 - step / task.steps)
            optimizer.zero_grad()
            job.loss(job.next_batch()).backward()
            optimizer.step()
    return job.model.state_dict()


@cache
def pretrained_mlp(model: Blueprint, variant: int, steps: int) -> dict[str, Tensor]:
    """Weights that have learned the first set of a table's targets."""
    data = Examples(synthetic.table(variant, model.arguments[0][0])[:2], 128)
    return pretrain(Task(model, regression_loss, data, steps=steps), variant, 0.02)

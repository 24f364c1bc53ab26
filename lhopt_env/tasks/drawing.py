"""What the random families share: equal builders, and the draws of length, data and start."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.task import Task

Draw = Callable[[np.random.Generator], Task]
T = TypeVar("T")
VALIDATION = 1024


@dataclass(frozen=True)
class Blueprint:
    """Builds a model. Blueprints that differ only in the starting weights are equal."""

    build: Callable[..., nn.Module]
    arguments: tuple[Any, ...]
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


def pick(rng: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_task(
    rng: np.random.Generator,
    name: str,
    model: Blueprint,
    loss: Callable[[Any, Any], Tensor],
    tensors: tuple[Tensor, ...],
    batch_size: int,
    most_steps: int,
    validation: int = VALIDATION,
    *,
    least_steps: int = 150,
    passes: float | None = None,
) -> Task:
    steps = int(log_uniform(rng, least_steps, most_steps))
    available = len(tensors[0]) - validation
    # One task in six makes many passes over little data, and can overfit.
    epochs = passes or (log_uniform(rng, 8, 60) if rng.random() < 1 / 6 else 0.1)
    examples = int(np.clip(steps * batch_size / epochs, 4 * batch_size, available))
    return Task(
        replace(model, scale=log_uniform(rng, 0.4, 2) if rng.random() < 0.4 else 1.0),
        loss,
        Examples(tuple(tensor[validation : validation + examples] for tensor in tensors), batch_size),
        held_out(*(tensor[:validation] for tensor in tensors)),
        steps=steps,
        name=name,
        lr=log_uniform(rng, 5e-6, 1.0) if rng.random() < 0.5 else None,
    )


def noise(rng: np.random.Generator, like: Tensor, low: float, high: float) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)) * log_uniform(rng, low, high)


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


def by_name(*families: Draw) -> dict[str, Draw]:
    return {f"family-{family.__name__.replace('_', '-')}": family for family in families}

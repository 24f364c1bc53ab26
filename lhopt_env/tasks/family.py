"""A distribution of tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from lhopt_env.tasks.randomness import Purpose, Randomness, stream
from lhopt_env.tasks.task import Task

# `draw` counts from here. An episode's seed is the user's small number, or is drawn below 2**31.
HELD_OUT_SEEDS = 2**62


@dataclass(frozen=True, eq=False)
class Family:
    """Draws a new task for each episode.

    Attributes:
        make: `(rng) -> Task`, where `rng` is a NumPy `Generator` seeded by the episode. While it runs, the global
            generators of torch, NumPy and Python are seeded too, and afterwards they are put back.
        name: Given to the drawn tasks that have none of their own.
    """

    make: Callable[[np.random.Generator], Task]
    name: str = "task"

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise TypeError(
                f"A Family needs a function (rng) -> Task, not a {type(self.make).__name__}. To mix tasks and "
                "families, pass a list of them as `task`, or a dict from each to its weight."
            )

    def __call__(self, rng: np.random.Generator) -> Task:
        task = self.make(rng)
        if not isinstance(task, Task):
            raise TypeError(f"The function of a Family must return a Task, not a {type(task).__name__}.")
        return replace(task, name=self.name) if task.name == "task" != self.name else task

    def draw(self, seed: int) -> Task:
        """A held-out task, as `lhopt bench` scores them: no episode draws it."""
        return self.for_episode(HELD_OUT_SEEDS + seed)

    def for_episode(self, seed: int) -> Task:
        """The task that an environment trains after `reset(seed=seed)`."""
        with Randomness(seed, Purpose.DATA, torch.device("cpu")):
            return self(stream(seed, Purpose.TASK))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # As for a Task: reading an environment's spec must not copy the data that `make` holds.
        return self

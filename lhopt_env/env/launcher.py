"""Starts runs: draws the task, and chooses the back end."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lhopt_env.backends.base import Backend, CannotStack
from lhopt_env.backends.compiled import Compiled
from lhopt_env.backends.cuda_graph import CudaGraphed
from lhopt_env.backends.graphs import GraphCache
from lhopt_env.backends.memory import check_fits
from lhopt_env.backends.single import Single
from lhopt_env.backends.stacked import Stacked
from lhopt_env.env.run import Run, count_tensors, with_gradients
from lhopt_env.env.scores import reference_for
from lhopt_env.env.settings import EnvSettings
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.tasks.family import Family
from lhopt_env.tasks.job import build_model
from lhopt_env.tasks.randomness import Purpose, Randomness
from lhopt_env.tasks.registry import by_name, draw, task_source
from lhopt_env.tasks.task import Task

# The rows for tasks that are drawn, unless `tensors` is set. No built-in family has more.
DRAWN_TENSORS = 32


def episode_seed(seed: int | None, generator: np.random.Generator) -> int:
    return int(generator.integers(2**31)) if seed is None else seed


class Launcher:
    @with_gradients
    def __init__(self, settings: EnvSettings, rendered: bool = False) -> None:
        self.settings, self.device, self._rendered = settings, torch.device(settings.device), rendered
        self.use_tasks(settings.tasks)
        faster = {"cpu": Compiled, "cuda": CudaGraphed} if settings.compile else {}
        self._stack: type[Stacked] = faster.get(self.device.type, Stacked)
        self._graphs = GraphCache()
        self._warned: set[str] = set()
        self._fitting: tuple[Task | None, int] = (None, 0)
        if settings.per_tensor and settings.tensors is None and not isinstance(self.source, Task):
            self.settings = settings = settings.model_copy(update={"tensors": DRAWN_TENSORS})
        if settings.per_tensor or settings.module_scopes or not settings.stackable:
            # These can only be checked against a model. Doing so now puts the error where the mistake was made.
            task = self.draw(0)
            backend = Single(task, 0, self.device, settings)
            self.settings = settings.for_tensors(count_tensors(backend))
            InnerOptimizer(backend.params, 1, task.steps, self.settings, backend.model)

    def use_tasks(self, tasks: Any) -> None:
        self.source = task_source(tasks)
        self._entries, self._sources = by_name(tasks), dict[str, Task | Family]()

    @property
    def task_names(self) -> list[str]:
        return list(self._entries)

    def chosen_by(self, options: Mapping[str, Any] | None) -> str | None:
        """The name of the task that the options of `reset` ask for."""
        if not isinstance(options, Mapping | None):
            raise ValueError(f"The options of reset must be a dict, as in {{'task': name}}, not {options!r:.80}.")
        for key in (options or {}).keys() - {"task"}:
            raise ValueError(f"Unknown option {key!r} of reset. Choose from: task.")
        if (name := (options or {}).get("task")) is not None and name not in self.task_names:
            raise ValueError(f"This environment has no task {name!r:.80}. Choose from: {', '.join(self.task_names)}.")
        return name

    @with_gradients
    def draw(self, seed: int, name: str | None = None) -> Task:
        if name is not None and name not in self._sources:
            self._sources[name] = task_source(self._entries[name])
        return draw(self.source if name is None else self._sources[name], seed)

    @with_gradients
    def check_fits(self, members: int, task: Task) -> None:
        """Refuses members that memory cannot hold. A task is not checked again, since by then they fill it."""
        if task is not self._fitting[0] or members > self._fitting[1]:
            with Randomness(0, Purpose.MODEL, self.device):
                check_fits(members, build_model(task, torch.device("cpu")), self.device)
            self._fitting = (task, members)

    def _run(self, task: Task, backend: Backend, settings: EnvSettings) -> Run:
        run = Run(task, backend, settings, reference_for(task, settings))
        if self._rendered:
            run.keep_curves()
        return run

    @with_gradients
    def single(self, seed: int, task: Task | None = None) -> Run:
        task, settings = self.settings.adapt(task or self.draw(seed))
        return self._run(task, Single(task, seed, self.device, settings), settings)

    @with_gradients
    def cohort(self, seeds: Sequence[int], shared: bool, stack: bool = True, name: str | None = None) -> list[Run]:
        """Runs for `seeds`, in order, on the first seed's task: one run of them all if they can be stacked."""
        drawn = self.draw(seeds[0], name)
        self.check_fits(len(seeds), drawn)
        if stack and not self.settings.debug and len(seeds) > 1:
            task, settings = self.settings.adapt(drawn)
            try:
                backend = self._stack(task, seeds, self.device, shared, self._graphs, settings)
                return [self._run(task, backend, settings)]
            except CannotStack as reason:
                if str(reason) not in self._warned:
                    message = f"The model of {task.name!r} cannot be stacked, so its members run one by one: {reason}."
                    warnings.warn(message, stacklevel=2)
                self._warned.add(str(reason))
        return [self.single(seeds[0] if shared else seed, drawn) for seed in seeds]

"""Turns what a user gives as `task` into a `Task` or a `Family`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from lhopt_env.names import unknown
from lhopt_env.references import is_reference, resolve
from lhopt_env.signatures import check_takes_no_arguments
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.family import Family
from lhopt_env.tasks.mini import MINI_TASKS
from lhopt_env.tasks.named import NAMED_TASKS
from lhopt_env.tasks.suites import SUITE_TASKS
from lhopt_env.tasks.task import Task

TASKS: dict[str, Callable[[], Task]] = NAMED_TASKS | SUITE_TASKS | MINI_TASKS
VARIED = "family-varied"
# Each task of a benchmark has its peers tuned, which takes minutes.
DRAWS_PER_FAMILY = 3


@dataclass(frozen=True)
class _InFloat32:
    """Calls `function` with float32 as torch's default, so that a built-in task is the same under any default."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            made = self.function(*arguments)
        finally:
            torch.set_default_dtype(default)
        return replace(made, model=_InFloat32(made.model)) if isinstance(made, Task) else made


def _from_file(reference: str) -> Task | Family:
    found, name = resolve(reference, "task"), reference.rpartition(":")[2]
    check_takes_no_arguments(found, reference)
    found = found() if callable(found) and not isinstance(found, Family) else found
    if not isinstance(found, Task | Family | list | tuple | Mapping):
        raise ValueError(
            f"{reference} must be a Task or a function that returns one, not a {type(found).__name__}. "
            "It may also be a Family, or a list or dict of tasks and families."
        )
    source = task_source(found)
    return replace(source, name=name) if source.name == "task" else source


def _named(name: str) -> Task | Family:
    if drawn := re.fullmatch(r"(.+)@(\d+)", name):
        family = _named(drawn[1])
        if isinstance(family, Task):
            raise ValueError(f"{drawn[1]!r} is one task, so nothing can be drawn from it. Leave out '@{drawn[2]}'.")
        return family.draw(int(drawn[2]))
    if is_reference(name):
        return _from_file(name)
    if name.endswith(".py"):
        raise ValueError(f"Say which task in {name} is meant, as in {name}:my_task.")
    if name in FAMILIES:
        return Family(_InFloat32(FAMILIES[name]), name.removeprefix("family-"))
    if name not in TASKS:
        raise unknown("task", name, (*TASKS, *FAMILIES))
    return replace(_InFloat32(TASKS[name])(), name=name)


def weighted(wanted: Any) -> list[tuple[Any, float]]:
    """The entries of a list or a dict, with their weights. In a list, a name may end in "=weight"."""
    pairs: list[tuple[Any, Any]] = list(wanted.items()) if isinstance(wanted, Mapping) else []
    for entry in () if pairs else wanted:
        if isinstance(entry, str) and (given := re.fullmatch(r"(.+)=([^=:/\\]*)", entry)):
            try:
                pairs.append((given[1], float(given[2])))
            except ValueError:
                pairs.append((given[1], given[2]))
        else:
            pairs.append((entry, 1.0))
    for entry, weight in pairs:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            label = getattr(entry, "name", entry)
            raise ValueError(f"The weight of the task {label!r} must be a finite number of at least 0, not {weight!r}.")
    if not any(weight for _, weight in pairs):
        raise ValueError("The setting 'task' must hold at least one task or family with a weight above 0.")
    return [(entry, float(weight)) for entry, weight in pairs if weight]


def by_name(wanted: Any) -> dict[str, dict[Any, float]]:
    """The entries of a valid `task` setting and their weights, under their names."""
    named: dict[str, dict[Any, float]] = {}
    for entry, weight in weighted(wanted) if isinstance(wanted, list | tuple | Mapping) else [(wanted or VARIED, 1.0)]:
        if isinstance(entry, str | Task | Family):
            named.setdefault(entry if isinstance(entry, str) else entry.name, {})[entry] = weight
        else:
            named |= by_name(entry)
    return named


def task_source(wanted: Any) -> Task | Family:
    """One task, or a family. A list or a dict from entries to weights is a family that first picks an entry."""
    if isinstance(wanted, Task | Family):
        return wanted
    wanted = [VARIED] if wanted is None else [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(wanted, list | tuple | Mapping):
        hint = " Wrap a function (rng) -> Task in lhopt_env.Family." if callable(wanted) else ""
        raise ValueError(
            f"The setting 'task' must be a Task, a name or a list of those, not {wanted!r:.80}. "
            f"It may also be a Family, or a dict from any of these to weights.{hint}"
        )
    entries, weights = zip(*weighted(wanted), strict=True)
    sources = [_named(entry) if isinstance(entry, str) else task_source(entry) for entry in entries]
    shares = np.array(weights) / max(weights)

    def mix(rng: np.random.Generator) -> Task:
        # The two ways take other numbers from `rng`, so joining them would change the task of each seed.
        equal = shares.min() == 1
        source = sources[rng.integers(len(sources)) if equal else rng.choice(len(sources), p=shares / shares.sum())]
        return source if isinstance(source, Task) else source(rng)

    return sources[0] if len(sources) == 1 else Family(mix)


def draw(source: Task | Family, seed: int) -> Task:
    return source if isinstance(source, Task) else source.for_episode(seed)


def find_task(name: str) -> Task:
    """A built-in task, "file.py:name", or the task that a family draws from a seed, as "family@seed"."""
    source = _named(name)
    if isinstance(source, Family):
        raise ValueError(f"{name!r} is a family of tasks, and one task is needed here. Draw one, as in {name}@0.")
    return source


def fixed_tasks(names: Iterable[str]) -> list[str]:
    """Names for `find_task`, with each family replaced by a few of its draws, in proportion to its weight."""
    pairs = weighted(list(names))
    # A built-in task is not built here, since that can read a data set.
    families = {name: weight for name, weight in pairs if name not in TASKS and isinstance(_named(name), Family)}
    fixed = []
    for name, weight in pairs:
        if name in families:
            draws = max(1, round(DRAWS_PER_FAMILY * len(families) * weight / sum(families.values())))
            fixed += [f"{name}@{seed}" for seed in range(draws)]
        else:
            fixed.append(name)
    return fixed

"""Finds tasks by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lhopt_env.names import unknown
from lhopt_env.references import is_reference, resolve
from lhopt_env.tasks.drawing import Family
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.harder import HARDER_FAMILIES
from lhopt_env.tasks.named import NAMED_TASKS
from lhopt_env.tasks.suites import SUITE_TASKS
from lhopt_env.tasks.task import Task

TASKS: dict[str, Callable[[], Task]] = NAMED_TASKS | SUITE_TASKS
ALL_FAMILIES = FAMILIES | HARDER_FAMILIES


def _from_file(reference: str) -> Task:
    found, name = resolve(reference, "task"), reference.rpartition(":")[2]
    task = found() if callable(found) else found
    if not isinstance(task, Task):
        raise ValueError(f"{reference} must be a Task or a function that returns one, not a {type(task).__name__}.")
    return replace(task, name=name) if task.name == "task" else task


def find_task(name: str) -> Task:
    """A built-in task, or "file.py:name", which is a `Task` or a function that returns one."""
    if is_reference(name):
        return _from_file(name)
    if name.endswith(".py"):
        raise ValueError(f"Say which task in {name} is meant, as in {name}:my_task.")
    if name in ALL_FAMILIES:
        raise ValueError(f"{name!r} is a family of tasks, and one task is needed here. `lhopt tasks` lists them.")
    if name not in TASKS:
        raise unknown("task", name, (*TASKS, *ALL_FAMILIES))
    return TASKS[name]()


def task_source(wanted: Any) -> Task | Family:
    """One task, or a function that draws one. From a list each entry is equally likely."""
    if isinstance(wanted, Task):
        return wanted
    if isinstance(wanted, str):
        return ALL_FAMILIES.get(wanted) or find_task(wanted)
    if wanted is not None and not (isinstance(wanted, list | tuple) and wanted):
        raise ValueError(f"The setting 'task' must be a Task, a name or a list of those, not {wanted!r:.80}.")
    sources = [task_source(entry) for entry in wanted or FAMILIES]
    if len(sources) == 1:
        return sources[0]

    def draw(rng: Any) -> Task:
        source = sources[rng.integers(len(sources))]
        return source if isinstance(source, Task) else source(rng)

    return draw

"""`lhopt tasks`."""

from tabulate import tabulate

from lhopt_env.settings import Settings
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.registry import TASKS


class ListSettings(Settings):
    """The listing has no settings."""


def list_tasks(settings: ListSettings) -> None:
    rows = [(name, (builder.__doc__ or "").partition("\n")[0]) for name, builder in (TASKS | FAMILIES).items()]
    print(tabulate(rows, ("Task", "What it is")))

"""The `lhopt` command. It is the one place that reaches `agents` and `benchmarks`, and loads each command lazily."""

import argparse
import importlib
import sys
import sysconfig
import traceback
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import lhopt_env
from lhopt_env.names import unknown

# For each command: its module, its settings class, its function, and its line in the help.
COMMANDS = {
    "tasks": ("lhopt_env.tasks.listing", "ListSettings", "list_tasks", "List the built-in tasks and families."),
    "train": ("lhopt_env.agents.command", "TrainSettings", "train_command", "Train a policy with PPO."),
    "run": (
        "lhopt_env.agents.command",
        "RunSettings",
        "run_command",
        "Run a policy on a task, beside the uncontrolled run.",
    ),
    "bench": ("lhopt_env.benchmarks.command", "BenchSettings", "bench", "Measure a policy against tuned optimisers."),
    "baselines": (
        "lhopt_env.benchmarks.baselines",
        "BaselineSettings",
        "baselines",
        "Train and score the baselines of LHOptMini-v0, and your agent beside them.",
    ),
    "record": ("lhopt_env.agents.record", "RecordSettings", "record", "Write episodes as a Minari data set."),
}
_POSITIONAL = {"run": "task"}
_OWN_FOLDERS = (
    Path(__file__).parent,
    *(Path(lhopt_env.__path__[-1], name) for name in ("observers", "agents", "benchmarks")),
)
_LIBRARIES = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))


def _add_flags(parser: argparse.ArgumentParser, model: type[BaseModel], positional: str | None) -> list[str]:
    """A flag per field, and their spellings. Values stay text, which pydantic converts as it does a recipe's."""
    flags: list[str] = []
    for name, field in model.model_fields.items():
        kinds = {field.annotation, *typing.get_args(field.annotation)}
        kinds |= {typing.get_origin(kind) for kind in kinds}
        text = (field.description or "").replace("%", "%%")
        if isinstance(field.default, str | int | float) and bool not in kinds:
            text += f" (default: {field.default})"
        options: dict[str, Any] = {}
        if bool in kinds:
            options = {"action": argparse.BooleanOptionalAction}
        elif kinds & {tuple, list}:
            options = {"nargs": "+", "action": "extend"}
        elif type(None) in kinds:
            options = {"type": lambda value: None if value == "none" else value}
        spelling = name if name == positional else f"--{name.replace('_', '-')}"
        flags += parser.add_argument(spelling, help=text, **options).option_strings
    return flags


def _within(file: str, folders: Sequence[Path]) -> bool:
    return any(Path(file).resolve().is_relative_to(folder.resolve()) for folder in folders)


def _is_ours(error: BaseException) -> bool:
    """Whether lhopt raised it on purpose, or met it in the file system. One from a user's code keeps its traceback."""
    here = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    # An error from a worker brings the files of its traceback along.
    files = getattr(error.__cause__, "files", here)
    users = [file for file in files if not file.startswith("<frozen") and not _within(file, _OWN_FOLDERS + _LIBRARIES)]
    return _within(files[-1], _OWN_FOLDERS) or (isinstance(error, OSError) and not users)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser("lhopt", description="Train, run and judge policies that steer PyTorch training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (*_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
    if not arguments or arguments[0] not in COMMANDS:
        parser.parse_args(arguments)
    module_name, model_name, function_name, _ = COMMANDS[arguments[0]]
    module = importlib.import_module(module_name)
    model, command = getattr(module, model_name), commands.choices[arguments[0]]
    flags = _add_flags(command, model, _POSITIONAL.get(arguments[0]))
    parsed, rest = command.parse_known_args(arguments[1:])
    if rest:
        command.error(str(unknown("argument", rest[0], flags)))
    try:
        # The flags of train are whole only with its recipe, so it parses them itself.
        getattr(module, function_name)(vars(parsed) if arguments[0] == "train" else model.parse(**vars(parsed)))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except (ValueError, OSError, MemoryError, ImportError) as error:
        if not _is_ours(error):
            raise
        print(f"lhopt {arguments[0]}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    return 0

"""The `lhopt` command. It is the one place that reaches `agents` and `benchmarks`, and loads each command lazily."""

import argparse
import importlib
import sys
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
}
_POSITIONAL = {"run": "task"}
_OWN_FOLDERS = (
    Path(__file__).parent,
    *(Path(lhopt_env.__path__[-1], name) for name in ("observers", "agents", "benchmarks")),
)


def _add_flags(parser: argparse.ArgumentParser, model: type[BaseModel], positional: str | None) -> None:
    """A flag per field. Values stay text, and pydantic converts and checks them as it does a recipe's."""
    for name, field in model.model_fields.items():
        kinds = {field.annotation, *typing.get_args(field.annotation)}
        kinds |= {typing.get_origin(kind) for kind in kinds}
        text = (field.description or "").replace("%", "%%")
        if isinstance(field.default, str | int | float) and bool not in kinds:
            text += f" (default: {field.default})"
        if name == positional:
            parser.add_argument(name, help=text)
        elif bool in kinds:
            parser.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, help=text)
        else:
            several: dict[str, Any] = {"nargs": "+", "action": "extend"} if kinds & {tuple, list} else {}
            parser.add_argument(f"--{name.replace('_', '-')}", help=text, **several)


def _is_ours(error: BaseException) -> bool:
    """Whether lhopt raised it on purpose. An error from the user's own code keeps its traceback."""
    remote = error.__cause__ if type(error.__cause__).__name__ == "_RemoteTraceback" else None
    if remote is not None:
        files = [line.split('"')[1] for line in str(remote).splitlines() if line.lstrip().startswith('File "')]
    else:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    innermost = Path(files[-1]).resolve()
    if isinstance(error, OSError) and error.filename is not None and "pathlib" in str(innermost):
        innermost = Path(next(file for file in reversed(files) if "pathlib" not in file)).resolve()
    return any(innermost.is_relative_to(folder.resolve()) for folder in _OWN_FOLDERS)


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
    _add_flags(command, model, _POSITIONAL.get(arguments[0]))
    parsed, rest = command.parse_known_args(arguments[1:])
    if rest:
        command.error(str(unknown("argument", rest[0], command._option_string_actions)))
    try:
        getattr(module, function_name)(model.parse(**vars(parsed)))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except (ValueError, OSError, MemoryError, ImportError) as error:
        if not _is_ours(error):
            raise
        print(f"lhopt {arguments[0]}: {error}", file=sys.stderr)
        return 2
    return 0

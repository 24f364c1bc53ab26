"""Finds a user's own object from "file.py:name". This runs the file, so only a user's own words may lead here."""

import runpy
import sys
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

from lhopt_env.names import unknown


def is_reference(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and ".py:" in value


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0]).expanduser()


@cache
def _run_file(path: Path, modified: int) -> dict[str, Any]:
    # As for a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return runpy.run_path(str(path), run_name=path.stem)


def resolve(reference: str, kind: str) -> Any:
    """The object that "file.py:name" names. `kind` says what it is for, such as "task", in errors."""
    (file, _, name), path = reference.rpartition(":"), file_of(reference).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {file!r}, which the {kind} {reference!r} names.")
    found = _run_file(path, path.stat().st_mtime_ns)
    if name not in found:
        raise unknown(f"name in {file}:", name, (key for key in found if not key.startswith("_")))
    return found[name]

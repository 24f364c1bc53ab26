"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path


def cache_folder() -> Path:
    """Holds downloads, compiled code and finished benchmark runs."""
    if named := os.environ.get("LHOPT_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lhopt"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_new(out: Path, names: Iterable[str], overwrite: bool) -> None:
    """Of the files that a command is going to write in its --out."""
    for path in (out / name for name in names):
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Choose another --out.")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    check_writable(out, "--out")


def check_writable(folder: Path, purpose: str) -> None:
    """Makes the folder and tries a file in it, so that no work is done that could not be kept."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise type(error)(f"{purpose} must be a writable folder, and {folder} is not: {reason}.") from None

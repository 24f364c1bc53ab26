"""Finished runs of one task: those that ship with the package, and those in the user's cache folder."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from lhopt_env.benchmarks.fingerprint import Fingerprint
from lhopt_env.files import write_atomically

FORMAT = 1
SHIPPED = Path(__file__).parent / "stored"


class _TaskFile(BaseModel):
    format: Literal[1]
    fingerprint: Fingerprint
    entries: dict[str, Any] = {}


class _EntryFile(BaseModel):
    format: Literal[1]
    value: dict[str, Any]


File = TypeVar("File", _TaskFile, _EntryFile)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _read(path: Path, kind: type[File]) -> File | None:
    """A file that is missing, damaged or of another format is a miss: its runs are made again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValidationError):
        return None


def check_store(path: Path) -> None:
    """Refuses a file that `ship` would replace without being able to keep its runs."""
    if path.exists() and _read(path, _TaskFile) is None:
        raise ValueError(f"{path} is damaged, or holds no stored runs of this version. Move it, or change --store.")


def _write(path: Path, **content: Any) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}).encode())


def _find(paths: list[Path], fingerprint: Fingerprint) -> tuple[Path, dict[str, Any]] | None:
    """The first file that is of this task, and its entries."""
    for path in sorted(paths):
        content = _read(path, _TaskFile)
        if content is not None and fingerprint.matches(content.fingerprint):
            return path, content.entries
    return None


class TaskCache:
    """JSON objects by key. Each is a file of its own, so that benchmarks can share the folder and be killed."""

    def __init__(self, fingerprint: Fingerprint, folder: Path, shipped: Path | None) -> None:
        self._fingerprint = fingerprint
        found = _find(list(folder.glob(f"{fingerprint.exact}-*/task.json")), fingerprint)
        self._folder = found[0].parent if found else folder / f"{fingerprint.exact}-{_hash(str(fingerprint.probes))}"
        if found is None:
            _write(self._folder / "task.json", fingerprint=asdict(fingerprint))
        stored = _find(list(shipped.glob("*.json")), fingerprint) if shipped else None
        self._shipped: dict[str, Any] = stored[1] if stored else {}
        self.used: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        if key in self._shipped:
            self.used[key] = self._shipped[key]
        elif (content := _read(self._folder / f"{_hash(key)}.json", _EntryFile)) is not None:
            self.used[key] = content.value
        return self.used.get(key)

    def put(self, key: str, value: dict[str, Any]) -> None:
        self.used[key] = value
        _write(self._folder / f"{_hash(key)}.json", key=key, value=value)

    def ship(self, path: Path, made_with: dict[str, Any]) -> None:
        """Adds the peers' entries that were used to a file for the `shipped` folder, one to a line."""
        _, kept = _find([path], self._fingerprint) or (path, {})
        # An entry that depends on our own code would be stale after any edit.
        kept |= {key: value for key, value in self.used.items() if " code=" not in key}
        head = json.dumps({"format": FORMAT, "made_with": made_with, "fingerprint": asdict(self._fingerprint)})
        lines = (f"{json.dumps(key)}:{json.dumps(kept[key], separators=(',', ':'))}" for key in sorted(kept))
        entries = ",\n".join(lines)
        write_atomically(path, f'{head[:-1]}, "entries": {{\n{entries}\n}}}}\n'.encode())

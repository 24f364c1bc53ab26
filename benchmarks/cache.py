"""Finished runs of one task: those that ship with the package, and those in the user's cache folder."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lhopt_env.benchmarks.fingerprint import Fingerprint
from lhopt_env.files import write_atomically

FORMAT = 1
SHIPPED = Path(__file__).parent / "stored"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _read(path: Path) -> dict[str, Any] | None:
    """A file that is missing, damaged or of another format is a miss: its runs are made again."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) and content.get("format") == FORMAT else None


def _write(path: Path, **content: Any) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}).encode())


def _find(paths: list[Path], fingerprint: Fingerprint) -> tuple[Path, dict[str, Any]] | None:
    for path in sorted(paths):
        content = _read(path)
        if content is not None and fingerprint.matches(Fingerprint(**content["fingerprint"])):
            return path, content
    return None


class TaskCache:
    """JSON values by key. Each is a file of its own, so that benchmarks can share the folder and be killed."""

    def __init__(self, fingerprint: Fingerprint, folder: Path, shipped: Path | None) -> None:
        self._fingerprint = fingerprint
        found = _find(list(folder.glob(f"{fingerprint.exact}-*/task.json")), fingerprint)
        self._folder = found[0].parent if found else folder / f"{fingerprint.exact}-{_hash(str(fingerprint.probes))}"
        if found is None:
            _write(self._folder / "task.json", fingerprint=asdict(fingerprint))
        stored = _find(list(shipped.glob("*.json")), fingerprint) if shipped else None
        self._shipped: dict[str, Any] = stored[1]["entries"] if stored else {}
        self.used: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        if key in self._shipped:
            self.used[key] = self._shipped[key]
        elif (content := _read(self._folder / f"{_hash(key)}.json")) is not None:
            self.used[key] = content["value"]
        return self.used.get(key)

    def put(self, key: str, value: Any) -> None:
        self.used[key] = value
        _write(self._folder / f"{_hash(key)}.json", key=key, value=value)

    def ship(self, path: Path, made_with: dict[str, Any]) -> None:
        """Writes every entry that was used, one to a line, as a file for the `shipped` folder."""
        head = json.dumps({"format": FORMAT, "made_with": made_with, "fingerprint": asdict(self._fingerprint)})
        lines = (f"{json.dumps(key)}:{json.dumps(self.used[key], separators=(',', ':'))}" for key in sorted(self.used))
        entries = ",\n".join(lines)
        write_atomically(path, f'{head[:-1]}, "entries": {{\n{entries}\n}}}}\n'.encode())

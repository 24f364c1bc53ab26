"""What a steered run's key holds, so that a cached run outlives neither its agent nor the code that made it."""

import hashlib
import io
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from lhopt_env import Policy

# In a checkout the last three lie beside the first, and once installed they lie in it.
PACKAGES = ("lhopt_env", "lhopt_env.observers", "lhopt_env.agents", "lhopt_env.benchmarks")
SOURCE_SUFFIXES = (".py", ".c", ".h")


def _hash_files(files: Mapping[str, Path]) -> str:
    contents = [(name, files[name].read_bytes()) for name in sorted(files)]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:12]


@cache
def source_hash() -> str:
    """Of every source file of the product. It names no file, so none can be moved out of its sight."""
    folders = {package.replace(".", "/"): Path(import_module(package).__path__[0]) for package in PACKAGES}
    return _hash_files(
        {
            f"{name}/{file.relative_to(folder).as_posix()}": file
            for name, folder in folders.items()
            for file in folder.rglob("*")
            if file.suffix in SOURCE_SUFFIXES and file.is_file()
        }
    )


def neighbours_hash(file: Path) -> str:
    """Of the imported modules that lie in the folder of a user's file or below it, apart from installed ones."""
    folder = file.resolve().parent
    named = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: Path(path) for name, path in named.items() if isinstance(path, str)}
    own = {name: path for name, path in paths.items() if path.is_relative_to(folder) and path.is_file()}
    return _hash_files({name: path for name, path in own.items() if "site-packages" not in path.parts})


class _StablePickler(cloudpickle.Pickler):
    """Leaves out what differs between processes: addresses, the order of sets and the random ids of classes."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Policy):
            return value.digest
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().contiguous()
            return str(value.dtype), tuple(value.shape), dense.flatten().view(torch.uint8).numpy().tobytes()
        return sorted(map(digest, value)) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return tuple, ((value.__qualname__, value.__bases__),), reduced[2]
        return reduced


def digest(value: Any) -> str:
    """Of an object's data, and of the code and globals of any function or class in it that a user's file defines."""
    if isinstance(value, Policy):
        return value.digest
    content = io.BytesIO()
    _StablePickler(content).dump(value)
    return hashlib.sha256(content.getvalue()).hexdigest()[:24]

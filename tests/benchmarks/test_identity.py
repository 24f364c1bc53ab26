import shutil
import sys
from pathlib import Path

import pytest

from lhopt_env.benchmarks import identity


@pytest.fixture
def hash_now(tmp_path, monkeypatch):
    """Hashes a copy of the source in `tmp_path`, laid out as it is once installed."""
    for package in identity.PACKAGES:
        copy = tmp_path.joinpath(*package.split("."))
        shutil.copytree(sys.modules[package].__path__[0], copy, ignore=shutil.ignore_patterns("stored", "shipped"))
    in_checkout = identity.source_hash()
    for package in identity.PACKAGES:
        monkeypatch.setattr(sys.modules[package], "__path__", [str(tmp_path.joinpath(*package.split(".")))])
    assert identity.source_hash.__wrapped__() == in_checkout
    return identity.source_hash.__wrapped__


def test_an_edit_to_any_imported_module_or_a_move_changes_the_hash(hash_now, tmp_path):
    imported = {name: module for name, module in sys.modules.items() if name.startswith("lhopt_env.")}
    # One module of each package.
    modules = {module.__package__: name for name, module in imported.items() if not hasattr(module, "__path__")}
    assert {"lhopt_env.optim", "lhopt_env.attach", "lhopt_env.policy", "lhopt_env.observers"} <= set(modules)
    seen = {hash_now()}
    for name in modules.values():
        file = tmp_path / Path(*name.split(".")).with_suffix(".py")
        file.write_text(file.read_text() + "\n")
        seen.add(hash_now())
    moved = tmp_path / "lhopt_env/new/deep/moved.py"
    moved.parent.mkdir(parents=True)
    file.rename(moved)
    seen.add(hash_now())
    moved.write_text("")
    assert len(seen | {hash_now()}) == len(modules) + 3

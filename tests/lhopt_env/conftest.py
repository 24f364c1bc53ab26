import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a file of `examples/` as a script, in an empty folder. Returns its variables."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")

    return run

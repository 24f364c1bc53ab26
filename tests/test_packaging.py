"""The package as users install it, outside the checkout and beside modules of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lhopt_env.benchmarks.identity import source_hash

ROOT = Path(__file__).parents[1]
INNER = ("observers", "agents", "benchmarks")
USE = """
import lhopt_env, lhopt_env.agents.train, lhopt_env.benchmarks.command, observers, agents, benchmarks
print(lhopt_env.agents.train.__file__, lhopt_env.Policy.load().rule, observers.OWNER, agents.OWNER, benchmarks.OWNER)
print(lhopt_env.benchmarks.identity.source_hash())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_holds_every_file_and_leaves_users_their_names(tmp_path, source):
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    for name in ("lhopt_env", *INNER):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = {
        f"lhopt_env/{path.relative_to(clone)}".replace("lhopt_env/" * 2, "lhopt_env/") for path in clone.rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", clone)
        wanted = next((clone / "dist").glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email= commit -m all"):
            run("git", *command.split(), cwd=clone)
        wanted = f"git+{clone.as_uri()}"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, wanted)
    assert {str(path.relative_to(site)) for path in (site / "lhopt_env").rglob("*.*")} == files
    assert not [name for name in INNER if (site / name).exists()]

    for name in INNER:
        own = project / (f"{name}.py" if source == "wheel" else f"{name}/__init__.py")
        own.parent.mkdir(parents=True, exist_ok=True)
        own.write_text("OWNER = 'user'")
    printed = run(sys.executable, "-c", USE, cwd=project, env=os.environ | {"PYTHONPATH": str(site)})
    expected = [str(site / "lhopt_env/agents/train.py"), "shampoo", "user", "user", "user", source_hash()]
    assert printed.split() == expected


def test_the_benchmarks_run_as_modules_in_a_checkout():
    assert "--weights" in run(sys.executable, "-m", "benchmarks.overhead", "--help", cwd=ROOT)

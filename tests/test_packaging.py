import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("lhopt_env", "observers", "agents", "benchmarks")


def test_a_wheel_holds_every_file_and_works_away_from_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for name in PACKAGES for path in (source / name).rglob("*.*")}
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        # Other distributions use these names too, so we must own no file that they might.
        assert not {f"{name}/{file}" for name in PACKAGES[1:] for file in ("__init__.py", "py.typed")} & files
        wheel.extractall(tmp_path / "site")
    code = "import lhopt_env; print(lhopt_env.__file__, lhopt_env.Policy.load().rule)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert printed.split() == [str(tmp_path / "site/lhopt_env/__init__.py"), "shampoo"]

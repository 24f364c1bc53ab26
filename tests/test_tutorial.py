"""The tutorial runs as it is written."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

from lhopt_env.cli import main

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def test_the_tutorial_trains_measures_and_uses_an_agent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
    commands = [shlex.split(line) for line in re.findall(r"```sh\n(.*)\n```", PAGE)]
    assert len(commands) + sum(bool(line) for _, code in files for line in code.splitlines()) < 60
    for name, code in files:
        Path(name).write_text(code)
    try:
        for program, *arguments in commands:
            if program == "python":
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                assert main([*arguments, "--workers", "1"]) == 0
    finally:
        sys.modules.pop("mine", None)
    rate, _ = map(float, capsys.readouterr().out.splitlines()[-1].split())
    assert rate > 4e-3
    methods = {row["method"] for row in json.loads(Path("results/results.json").read_text())["summary"]}
    assert methods >= {"policy", "rule-tuned", "blind"}

"""The Python examples in the README and in the manual's core pages run as they stand."""

import re
from functools import partialmethod
from pathlib import Path

import pytest
from stable_baselines3 import PPO

from lhopt_env.tasks.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("environment", "tasks", "optimizer", "runs", "agents", "mini")),
    "docs/diagnosis.md",
]
EXAMPLES = {
    f"{page}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
}
(RESEARCHERS,) = (code for code in EXAMPLES.values() if "98_304" in code)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if (code := EXAMPLES[name]) == RESEARCHERS:
        # At its full size it takes minutes, and has the test below.
        monkeypatch.setattr(PPO, "__init__", partialmethod(PPO.__init__, n_steps=4))
        code = code.replace("98_304", "64").replace("episodes=100", "episodes=2")
    exec(compile(code, name, "exec"), {})


@pytest.mark.slow
def test_stock_ppo_learns_as_the_readme_says():
    exec(RESEARCHERS, variables := {})
    assert variables["score"] > 0.7


def test_the_manual_names_every_family():
    named = re.findall(r"`(?:family-)?([\w-]+)`", (ROOT / "docs/tasks.md").read_text())
    assert {f"family-{name}" for name in named} >= FAMILIES.keys()


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

import io
import shutil
from pathlib import Path

import pytest
import torch

from lhopt_env import Policy
from lhopt_env.agents.plan import make_plan
from lhopt_env.agents.recipe import RECIPES
from lhopt_env.cli import main
from lhopt_env.tasks.registry import find_task

RELEASED = Path(__file__).with_name("released") / "checkpoint-1.pt"


def settle(recipe, **flags):
    Path("r.toml").write_text(recipe)
    return make_plan({"out": "run", "recipe": "r.toml", **flags}).settings


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_built_in_recipes_are_valid(path):
    assert make_plan({"out": "run", "recipe": path.stem}).settings.recipe == path.stem


def test_flags_override_a_recipe_as_windows_saves_it(mine):
    (mine / "r.toml").write_bytes(b'\xef\xbb\xbfminutes = 2\r\ncohort-size = 5\r\ntask = "digits-mlp"\r\n')
    settings = make_plan({"out": "run", "recipe": "r.toml", "minutes": 3}).settings
    assert (settings.minutes, settings.cohort_size, settings.task) == (3, 5, ("digits-mlp",))


def test_a_flag_also_beats_what_stands_in_its_way(mine):
    assert settle("minutes = 2", episodes="9").minutes is None
    assert settle("episodes = 2", minutes="9").episodes is None
    started = settle('actions = "lr"\nlayers = 3', start_from="muon")
    assert started.actions == Policy.load("muon").settings["actions"]
    assert settle("", start_from="muon", layers=[str(width) for width in started.layers]).layers == started.layers
    assert settle('workers = "many"', workers="2").workers == 2


def test_every_flag_can_stand_in_a_recipe(mine):
    (mine / "r.toml").write_text('out = "there"\nrecipe = "demo"\nepisodes = 7\nlayers = 5\n[task]\ndigits-mlp = 2')
    settings = make_plan({"recipe": "r.toml"}).settings
    assert (settings.out.name, settings.steps, settings.minutes, settings.layers) == ("there", 120, None, (5,))
    assert settings.task == {"digits-mlp": 2}
    (mine / "run").mkdir()
    shutil.copy(RELEASED, mine / "run/checkpoint.pt")
    assert settle("resume = true\nepisodes = 6").episodes == settle("", resume=True, episodes=6).episodes == 30


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"minuts = 2", "Did you mean 'minutes'"),
        (b"minutes = ", "not valid TOML"),
        ("a=1".encode("utf-16"), "not UTF-8"),
        (b"ppo_lr = 1\nppo-lr = 2", "twice"),
        (b'recipe = "r.toml"', "back to itself"),
        (b'other_rules = "lion"', "other_rules"),
        (b'task = "digits-mlp=much"', "weight"),
        (b"rule = 3", "Unknown rule"),
        (b"[observers]\na = 1", "observers"),
    ],
)
def test_bad_recipes(mine, capsys, content, message):
    (mine / "r.toml").write_bytes(content)
    assert main(["train", "--out", "run", "--recipe", "r.toml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (mine / "run").exists()


def saved(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def changed(**changes):
    return saved(torch.load(RELEASED, weights_only=True) | changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is damaged"),
        (lambda: RELEASED.read_bytes()[:-999], "is damaged"),
        (lambda: RELEASED.read_bytes()[:99_999] + bytes(99) + RELEASED.read_bytes()[100_098:], "is damaged"),
        (lambda: saved(torch.ones(3)), "is not from"),
        (lambda: saved({"format": 1}), "is not from"),
        (lambda: changed(network={}), "is damaged"),
        (lambda: changed(format=9), "format version 9"),
    ],
)
def test_bad_checkpoints_get_one_line_and_are_left_alone(mine, capsys, content, message):
    (mine / "checkpoint.pt").write_bytes(content := content())
    assert main(["train", "--out", ".", "--resume"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (mine / "checkpoint.pt").read_bytes() == content


def test_a_tilde_means_the_home_folder_wherever_a_path_is_given(mine, monkeypatch):
    monkeypatch.setenv("HOME", str(mine))
    Policy.load("adamw").save("~/start.safetensors")
    (mine / "r.toml").write_text('out = "~/runs"\nstart_from = "~/start.safetensors"\ntask = "~/mine.py:bowl"')
    settings = make_plan({"recipe": "~/r.toml"}).settings
    assert (settings.out, settings.rule, find_task(settings.task[0]).steps) == (mine / "runs", "adamw", 8)
    assert not (mine / "~").exists()

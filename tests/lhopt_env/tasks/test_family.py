import random
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import Family, Task
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import find_task, fixed_tasks, task_source

MINE = """
import torch
from lhopt_env import Family, Task
def line(steps):
    return Task(lambda: torch.nn.Linear(2, 1), lambda m, x: m(x).square().mean(), [torch.ones(1, 2)], steps=steps)
lines = Family(lambda rng: line(int(rng.integers(4, 1000))))
one = line(3)
both = {lines: 1, one: 3}
"""


def fit(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def line(rng):
    """Draws from every generator that a user might."""
    x = torch.randn(16, width := int(rng.integers(2, 6)))
    y = x.sum(1, keepdim=True) * random.random() + np.random.rand()  # noqa: NPY002
    return Task(lambda: nn.Linear(width, 1), fit, [(x, y)], [(x, y)], steps=int(rng.integers(8, 20)))


def test_the_seed_decides_the_task_and_the_global_generators_stay(play):
    family = Family(line)
    env = gym.make("LHOpt-v2", task={family: 1}, decisions=2)
    before = torch.get_rng_state(), random.getstate()
    first, other, again = (play(env, seed)[2][-1] for seed in (0, 1, 0))
    assert first == again != other
    assert first["steps"] == family.for_episode(0).steps
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert list(env.spec.kwargs["task"]) == [family]


def test_each_cohort_draws_from_its_first_seed():
    family = Family(line)
    envs = gym.make_vec("LHOpt-v2", 4, task=family, decisions=1, cohort_size=2)
    envs.reset(seed=0)
    steps = envs.step([envs.neutral_action] * 4)[4]["steps"]
    assert steps.tolist() == [family.for_episode(seed).steps for seed in (0, 0, 2, 2)]


def test_weights_set_the_shares(make_task):
    mixed = task_source({Family(line, "lines"): 6, make_task(name="fixed"): 3, "noisy-quadratic": 1, "digits-mlp": 0})
    rng = np.random.default_rng(0)
    counts = Counter(mixed(rng).name for _ in range(2000))
    assert counts == pytest.approx({"lines": 1200, "fixed": 600, "noisy-quadratic": 200}, abs=60)


def test_families_in_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    for wanted in (["mine.py:lines", "mine.py:one=3"], "mine.py:both"):
        source, rng = task_source(wanted), np.random.default_rng(0)
        assert np.mean([source(rng).steps == 3 for _ in range(1000)]) == pytest.approx(0.75, abs=0.04)
    drawn = find_task("mine.py:lines@7")
    assert (drawn.name, drawn.steps) == ("lines", task_source("mine.py:lines").draw(7).steps)
    expected = [*(f"mine.py:lines@{seed}" for seed in range(4)), "family-code@0", "family-code@1", "mine.py:one"]
    assert fixed_tasks(["mine.py:lines=2", "family-code", "mine.py:one"]) == expected
    with pytest.raises(ValueError, match=r"Draw one, as in mine\.py:lines@0"):
        find_task("mine.py:lines")


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (lambda: Family([line]), "needs a function"),
        (lambda: Family(lambda rng: None), "must return a Task, not a NoneType"),
        (lambda: line, "Wrap a function"),
        (lambda: {"digits-mlp": -1}, "weight of the task 'digits-mlp'.* not -1"),
        (lambda: ["digits-mlp=much"], "not 'much'"),
        (lambda: ["digits-mlp=nan"], "not nan"),
        (lambda: {"digits-mlp": 0}, "above 0"),
        (lambda: [], "at least one"),
        (lambda: "noisy-quadratic@1", "is one task"),
    ],
)
def test_bad_families(wanted, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gym.make("LHOpt-v2", task=wanted()).reset(seed=0)


@pytest.mark.parametrize("name", ["noisy-quadratic", "diabetes-mlp", "family-quadratic@0", "family-recurrent@0"])
def test_a_built_in_task_is_the_same_under_a_float64_default(name):
    torch.set_default_dtype(torch.float64)
    try:
        found = Job(find_task(name), 0).validate()
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == Job(find_task(name), 0).validate()

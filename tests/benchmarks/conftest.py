from concurrent.futures import ThreadPoolExecutor

import pytest

from lhopt_env import Policy
from lhopt_env.benchmarks import worker
from lhopt_env.benchmarks.command import BenchSettings, run_benchmark
from lhopt_env.policy.settings import PolicySettings

TASKS = """
import dataclasses

import torch
from torch import nn

from lhopt_env import Task
from lhopt_env.tasks.examples import Examples, held_out

generator = torch.Generator().manual_seed(0)
x = torch.randn(1024, 12, generator=generator) * torch.logspace(0, -1.5, 12)
y = x @ torch.randn(12, 1, generator=generator) + 0.02 * torch.randn(1024, 1, generator=generator)


def to_ones(layer):
    nn.init.ones_(layer.weight)


def with_slope_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad((outputs := model(inputs)).sum(), inputs, create_graph=True)
    return (outputs - batch[1]).square().mean() + 0.001 * slopes.square().mean()


regression = Task(
    lambda: nn.Linear(12, 1, bias=False),
    lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
    Examples((x[:768], y[:768]), 8),
    held_out(x[768:], y[768:]),
    steps=24,
)
brief = dataclasses.replace(regression, steps=8)
frozen = dataclasses.replace(brief, lr=2e-9, model=lambda: nn.Linear(12, 1, bias=False).apply(to_ones))
overfits = dataclasses.replace(
    regression, train=Examples((x[:12], torch.randn(12, 1, generator=generator)), 12), steps=8
)
negative = dataclasses.replace(
    regression, loss=lambda model, batch: regression.loss(model, batch) - 50, validation=None, steps=8
)
derivative = dataclasses.replace(
    brief, model=lambda: nn.Sequential(nn.BatchNorm1d(12), nn.Softplus(), nn.Linear(12, 1)), loss=with_slope_penalty
)
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LHOPT_CACHE", str(tmp_path / "cache"))
    # Waiting for the disk after each of a thousand tiny runs would take longer than the runs.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def task_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(TASKS)
    return path


@pytest.fixture
def policy_file(tmp_path):
    """The shipped policy, with few decisions."""
    shipped = Policy.load()
    settings = PolicySettings(**shipped.settings | {"decisions": 6})
    Policy(settings, shipped.weights, **dict(shipped.design)).save(tmp_path / "policy.safetensors")
    return tmp_path / "policy.safetensors"


@pytest.fixture
def executed(monkeypatch):
    """Every run that is really trained."""
    runs, execute = [], worker.execute
    monkeypatch.setattr(worker, "execute", lambda run, timed: runs.append(run) or execute(run, timed))
    return runs


@pytest.fixture
def judge(tmp_path, task_file):
    """Runs a benchmark in this process, on tasks of `task_file`."""

    def run(*tasks, **settings):
        worker.load_task.cache_clear()
        named = tuple(task if "-" in task else f"{task_file}:{task}" for task in tasks)
        defaults = {"out": tmp_path / "out", "task": named, "overwrite": True, "wall_clock": False}
        with ThreadPoolExecutor(1) as pool:
            return run_benchmark(BenchSettings.parse(**defaults | settings), pool)

    return run

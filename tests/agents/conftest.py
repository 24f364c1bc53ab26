import pytest

from lhopt_env.agents import workers

TASKS = '''
import os
import time
from pathlib import Path

import torch

from lhopt_env import Family, Hyperparameter, Task, Tracker
from lhopt_env.tasks.models import Quadratic, own_loss


def bowl(model=lambda: Quadratic(torch.ones(4)), loss=own_loss):
    return Task(model, loss, [[torch.zeros(1, 4)]], steps=8, lr=1e-3)


def flat():
    return bowl(loss=lambda model, batch: 1 + 0 * own_loss(model, batch))


bowls = Family(lambda rng: bowl(lambda curvature=rng.uniform(1, 2): Quadratic(torch.full((4,), curvature))))
rule = torch.optim.RMSprop
tracker = Tracker("left", lambda snapshot: 1 - snapshot.run["progress"])
action = Hyperparameter("strength", apply=lambda model, value: Path("applied").write_text(str(os.getpid())))


def _troubled(trouble):
    """The first worker to find the file takes it and meets the trouble."""

    def model():
        try:
            Path(__file__).with_name("trouble").unlink()
        except FileNotFoundError:
            return Quadratic(torch.ones(4))
        trouble()

    return bowl(model)


def dies():
    return _troubled(lambda: os._exit(1))


def hangs():
    return _troubled(lambda: time.sleep(600))


def raises():
    def my_loss(model, batch):
        raise ValueError("my own mistake")

    return bowl(loss=my_loss)
'''


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A user's folder with a file of tiny tasks, as the working directory."""
    (tmp_path / "mine.py").write_text(TASKS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tiny():
    return {"task": ["mine.py:bowl"], "decisions": 3, "actions": ["lr"], "cohort_size": 16, "cohorts": 1, "workers": 1}


@pytest.fixture
def in_process(monkeypatch):
    """Starting a process takes longer than these trainings do."""

    def submit(self, function, *arguments):
        job = workers.Future()
        job.set_result(function(*arguments))
        return job

    monkeypatch.setattr(workers.Workers, "submit", submit)

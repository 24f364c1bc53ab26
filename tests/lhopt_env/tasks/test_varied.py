"""The family that draws any other's job at any length and in any parameterisation."""

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env.env.launcher import DRAWN_TENSORS
from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.families.varied import varied
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import regression_loss
from lhopt_env.tasks.registry import VARIED
from lhopt_env.tasks.task import Task


def ones():
    layer = nn.Linear(3, 2)
    nn.init.ones_(layer.weight), nn.init.ones_(layer.bias)
    return layer


def draws(count):
    task = Task(ones, regression_loss, Examples((torch.ones(50_000, 3), torch.ones(50_000, 2)), 8), steps=1)
    draw = varied({"ones": lambda rng: task})
    return [draw(np.random.default_rng(seed)) for seed in range(count)]


def test_lengths_starts_and_units_cover_their_ranges():
    tasks = draws(3000)
    steps, models = [task.steps for task in tasks], [task.model() for task in tasks]
    assert 20 <= min(steps) < 25 < 15_000 < max(steps) <= 30_000
    units = np.array([model.units[0].item() for model in models])
    starts = np.array([model.model.weight[0, 0].item() for model in models]) * units
    assert units.min() < 0.02 < 50 < units.max()
    assert starts.min() == 0 < starts[starts > 0].min() < 2e-4 < 50 < starts.max()
    assert np.isclose(starts, 1).mean() > 0.8
    assert 0.1 < np.mean([task.train.size < 50_000 for task in tasks]) < 0.2
    assert min(task.train.size for task in tasks) == 384


def test_a_unit_changes_what_is_stored_and_not_what_is_computed():
    models = [model for model in (task.model() for task in draws(300)) if (model.units != 1).all()]
    unchanged = [
        m for m in models if all(torch.allclose(w * u, w**0) for w, u in zip(m.parameters(), m.units, strict=True))
    ]
    assert unchanged
    for model in unchanged:
        torch.testing.assert_close(model(torch.ones(3)), torch.full((2,), 4.0))


@pytest.mark.xdist_group("families")
def test_its_models_fit_the_rows_of_the_environment():
    for seed in range(60):
        model = Job(FAMILIES[VARIED](np.random.default_rng(seed)), 0).model
        assert sum(weight.requires_grad for weight in model.parameters()) <= DRAWN_TENSORS

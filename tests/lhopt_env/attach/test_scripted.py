"""A model that was made with `torch.jit.script`, against the same one unscripted."""

import pytest
import torch
from torch import nn

from lhopt_env import Guard, LHOpt, Monitor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
DATA = torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0))


def network(scripted):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    return torch.jit.script(model) if scripted else model


def train(model, optimizer, steps=range(20)):
    """The first batch is invalid."""
    for step in steps:
        x = DATA[step % 4] * (1 if step else torch.nan)
        (model(x) - x[:, :1].sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_lhopt_sees_its_repeats_restores_its_loaded_buffers_and_ends_where_the_plain_model_does():
    found = []
    for scripted in (False, True):
        model = network(scripted)
        optimizer = LHOpt(model, 40)
        model.load_state_dict(model.state_dict() | {"1.running_mean": torch.ones(8)})
        train(model, optimizer, [0])
        assert model.state_dict()["1.running_mean"].tolist() == [1] * 8
        train(model, optimizer, range(1, 20))
        assert optimizer.history[-1]["observation"]["log-planned-passes"] > 2
        found.append(model.state_dict())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_the_guard_and_the_monitor():
    readings = []
    for scripted in (False, True):
        model = network(scripted)
        optimizer = torch.optim.AdamW(model.parameters())
        with Guard(model, optimizer) as guard, Monitor(model, optimizer, every=5) as monitor:
            train(model, optimizer)
        assert [skip.step for skip in guard.skips] == [1]
        readings.append(monitor.latest()["gradient-norm/all"])
    assert readings[1] == pytest.approx(readings[0], rel=1e-4)

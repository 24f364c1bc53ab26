"""A bias that a batch norm takes away again has only rounding error for a gradient."""

import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


class Named(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(8, 32, 1), nn.BatchNorm1d(32), nn.Linear(32, 1)
        self.between = between

    def forward(self, x):
        return self.head(self.norm(self.between(self.conv(x[..., None])))[..., 0].relu())


def sequential():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))


def loss(model, x):
    return (model(x).float() - x.sin().sum(1, keepdim=True)).square().mean()


def train(make, steps, **settings):
    """The first steps of a run of 300, in bfloat16."""
    torch.manual_seed(0)
    optimizer = LHOpt(model := make(), 300, **settings)
    for x in torch.randn(steps, 32, 8):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model, x)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("make", [sequential, Named])
def test_the_running_statistics_keep_up_in_the_middle_of_a_run(make):
    model, held = train(make, 100)[0], torch.randn(4096, 8)
    assert loss(model.eval(), held) < 1.3 * loss(model.train(), held)


def test_a_bias_that_only_seems_cancelled_still_learns():
    start, later = (train(lambda: Named(torch.relu), steps)[0].conv.bias for steps in (0, 100))
    assert (later - start).abs().mean() > 0.02


def test_an_agent_with_one_rate_raises_it_for_all():
    optimizer = train(sequential, 20, policy=lambda seen: {"lr": 0.2}, tensor_actions=[], lr=1e-4)[1]
    assert optimizer.hyperparameters["lr"] > 2e-4

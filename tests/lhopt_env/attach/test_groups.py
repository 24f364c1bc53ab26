"""Parameter groups with rates of their own."""

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


def step(optimizer, steps):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.randn_like(parameter)
        optimizer.step()


@pytest.mark.parametrize("other", [1e-6, 1.0])
@pytest.mark.parametrize("first", [False, True])
def test_a_group_without_a_rate_starts_in_proportion_to_its_rms(other, first):
    body, head = nn.Linear(8, 32, bias=False), nn.Linear(32, 4, bias=False)
    groups = [{"params": [body.weight]}, {"params": [head.weight], "lr": other}]
    optimizer = LHOpt(nn.Sequential(body, head).parameters(), 50, policy=None, shape="constant")
    expected = optimizer.param_groups[0]["lr"]
    assert expected == pytest.approx(optimizer.settings.relative_lr * body.weight.square().mean().sqrt().item())
    groups.insert(0, {"params": [nn.Parameter(torch.ones(3))], "lr": other}) if first else None
    rates = [group["lr"] for group in LHOpt(groups, 50, policy=None, shape="constant").param_groups]
    assert rates[-2:] == pytest.approx([expected, other])


def test_an_added_group_starts_at_its_own_rate_and_then_follows_the_moves():
    weights = [nn.Parameter(torch.randn(4, 4)) for _ in range(3)]
    doubling = {"policy": lambda observation: {"lr": np.log(2)}, "shape": "constant"}
    optimizer = LHOpt(weights[:1], 66, lr=1e-6, **doubling)
    step(optimizer, 10)
    optimizer.add_param_group({"params": weights[1], "lr": 1e-3})
    optimizer.add_param_group({"params": weights[2]})
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([32e-6, 1e-3, 32e-6])
    step(optimizer, 2)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([64e-6, 2e-3, 64e-6])


def test_a_group_shows_its_weight_decay_and_a_checkpoint_does_not_fix_it():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))
        groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "weight_decay": 0.3}]
        return model, LHOpt(groups, 40, policy=lambda seen: {"weight-decay": 2.0}, actions=["weight-decay"])

    model, optimizer = build()
    optimizer.load_state_dict(build()[1].state_dict())
    start = optimizer.param_groups[0]["weight_decay"]
    for _ in range(6):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    shown = [group["weight_decay"] for group in optimizer.param_groups]
    assert shown == pytest.approx([optimizer.hyperparameters["weight-decay"], 0.3])
    assert shown[0] > start


def test_a_wrapper_may_keep_its_own_options_in_the_groups():
    wrapper = pytest.importorskip("pytorch_optimizer").SAM
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    first, sam = model(x).square().mean(), wrapper(model.parameters(), LHOpt, rho=0.02, total_steps=10)
    for step in [sam.first_step, sam.second_step] * 10:
        model(x).square().mean().backward()
        step(zero_grad=True)
    assert sam.base_optimizer.finished
    assert model(x).square().mean() < first

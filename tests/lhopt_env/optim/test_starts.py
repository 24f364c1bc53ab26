"""Starting weights of unusual sizes, under the default policy."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


def picture(points):
    return torch.sin(4 * points[:, :1] + torch.sin(3 * points[:, 1:]))


def left_after_training(model, loss, steps, **settings):
    first, optimizer = loss(2000).item(), LHOpt(model, steps, **settings)
    for _ in range(steps):
        loss(128).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss(2000).item() / first


def on_points(model):
    return lambda count: (model(points := torch.rand(count, 2) * 2 - 1) - picture(points)).square().mean()


def test_a_sine_network_with_a_far_larger_first_layer_fits_a_picture():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), Sine(), nn.Linear(64, 64), Sine(), nn.Linear(64, 1))
    for layer, bound in zip(model[::2], (1 / 2, *2 * [math.sqrt(6 / 64) / 30]), strict=True):
        nn.init.uniform_(layer.weight, -bound, bound)
    assert left_after_training(model, on_points(model), 150) < 0.01


def test_a_grid_that_starts_near_zero_does_not_crush_its_decoder():
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.grid = nn.Parameter(1e-4 * torch.randn(1, 4, 16, 16))
            self.decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))

        def forward(self, points):
            return self.decoder(nn.functional.grid_sample(self.grid, points[None, None], align_corners=True)[0, :, 0].T)

    torch.manual_seed(0)
    model = Field()
    assert left_after_training(model, on_points(model), 150) < 0.01


def test_embeddings_that_start_near_zero_factorise_a_matrix():
    torch.manual_seed(0)
    target, model = torch.randn(40, 3) @ torch.randn(3, 40), nn.ModuleList([nn.Embedding(40, 6), nn.Embedding(40, 6)])
    for table in model:
        nn.init.normal_(table.weight, std=1e-4)

    def loss(count):
        i, j = torch.randint(40, (2, count))
        return ((model[0](i) * model[1](j)).sum(1) - target[i, j]).square().mean()

    assert left_after_training(model, loss, 200) < 0.05


def test_each_tensor_starts_at_a_rate_for_its_own_size_held_near_what_its_shape_suggests():
    model = nn.Sequential(nn.Embedding(9, 16), *(nn.Linear(16, 16) for _ in range(3)))
    for weight, size in zip(model.parameters(), (1, 0.1, 0, 1e-4, 0.2, 5, 1e-3), strict=True):
        weight.data = size * torch.randn_like(weight).sign()
    rates = LHOpt(model, 100, policy=None, relative_lr=1).hyperparameters
    expected = [2 * 0.3, 0.1, 0.3 / 3, 0.25 / 20, 0.2, 2 * 0.25, 0.3 / 20]
    assert [rates[f"lr-tensor-{row}"] for row in range(7)] == pytest.approx(expected)


def test_the_decay_of_a_matrix_follows_its_own_size(monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.statistics.MEMORY", 0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False))
    nn.init.constant_(model[0].weight, 1e-4), nn.init.constant_(model[1].weight, 0.01)
    groups = [{"params": [layer.weight]} for layer in model]
    optimizer = LHOpt(groups, 100, policy=None, lr=1e-9, relative_decay=0.03)
    assert [group["weight_decay"] for group in optimizer.param_groups] == pytest.approx([30, 0.3], rel=1e-4)
    while len(optimizer.history) < 3:
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        nn.init.constant_(model[0].weight, 0.5)
    assert [group["weight_decay"] for group in optimizer.param_groups] == pytest.approx([0.006, 0.3], rel=1e-4)


def test_a_large_first_layer_does_not_hide_the_size_of_later_steps():
    def update_size(first):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 16, bias=False), nn.Linear(16, 16, bias=False), nn.Linear(16, 1))
        model[0].weight.data = first * torch.randn(16, 2).sign()
        model[1].weight.data = 0.01 * torch.randn(16, 16).sign()
        settings = {"rule": "shampoo", "fallback_roles": True, "observers": ["log-update-size"], "lr": 1e-6}
        optimizer = LHOpt(model, 400, policy=lambda seen: {}, **settings)
        while not optimizer.history:
            model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
        return optimizer.history[0]["observation"]["log-update-size/hidden"]

    # Each weight steps by an RMS of 0.2 times the rate.
    assert update_size(100) == pytest.approx(np.log(0.2 * 1e-6 / (0.01 * (1 + 32 * 4**2 / 256) ** 0.5)), abs=0.01)


def test_the_indices_of_one_table_are_not_taken_for_repeated_examples():
    model = nn.ModuleList([nn.Embedding(5, 4), nn.Embedding(500, 4)])
    optimizer = LHOpt(model, 100)
    for rows, columns in zip(torch.randint(5, (20, 8)), torch.randint(500, (20, 8)), strict=True):
        (model[0](rows) * model[1](columns)).sum().backward()
        optimizer.step()
    assert optimizer.history[-1]["observation"]["log-planned-passes"] == 0

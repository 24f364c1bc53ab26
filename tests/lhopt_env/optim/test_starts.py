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

    def left(**settings):
        torch.manual_seed(0)
        model = Field()
        return left_after_training(model, on_points(model), 150, **settings)

    # The run is chaotic, so rounding moves its loss by a tenth. Without the relief it ends 40 times higher.
    assert left() < left(heuristics={"most_growth": None}) / 10


def test_embeddings_that_start_near_zero_factorise_a_matrix():
    torch.manual_seed(0)
    target, model = torch.randn(40, 3) @ torch.randn(3, 40), nn.ModuleList([nn.Embedding(40, 6), nn.Embedding(40, 6)])
    for table in model:
        nn.init.normal_(table.weight, std=1e-4)

    def loss(count):
        i, j = torch.randint(40, (2, count))
        return ((model[0](i) * model[1](j)).sum(1) - target[i, j]).square().mean()

    assert left_after_training(model, loss, 200) < 0.05


def test_the_decay_of_a_large_matrix_follows_its_own_size():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False))
    nn.init.constant_(model[0].weight, 1e-4), nn.init.constant_(model[1].weight, 0.5)
    groups = [{"params": [layer.weight]} for layer in model]
    optimizer = LHOpt(groups, 10, policy=None, relative_decay=0.003, heuristics={"most_growth": 6})
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    assert decays == pytest.approx([0.003 / 1e-4, 6 * 0.003 / 0.5])


def test_the_decay_of_a_matrix_falls_as_it_grows():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False))
    for layer in model:
        nn.init.constant_(layer.weight, 0.01)
    groups = [{"params": [layer.weight]} for layer in model]
    optimizer = LHOpt(groups, 100, policy=None, lr=1e-8, relative_decay=0.003, heuristics={"most_growth": 6})
    while len(optimizer.history) < 3:
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        nn.init.constant_(model[0].weight, 0.5)
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    assert decays == pytest.approx([6 * 0.003 / 0.5, 0.003 / 0.01], rel=1e-4)


def test_a_large_first_layer_does_not_hide_the_size_of_later_steps():
    def update_size(first):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 16, bias=False), nn.Linear(16, 16, bias=False), nn.Linear(16, 1))
        model[0].weight.data = first * torch.randn(16, 2).sign()
        model[1].weight.data = 0.01 * torch.randn(16, 16).sign()
        settings = {"rule": "shampoo", "stand_ins": True, "observers": ["log-update-size"], "lr": 1e-6}
        optimizer = LHOpt(model, 400, policy=None, **settings)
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

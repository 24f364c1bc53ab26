"""Networks that stand for a function of coordinates."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.models import mlp, regression_loss
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator, pixels_of
from lhopt_env.tasks.task import Task


class Siren(nn.Module):
    """Sitzmann et al. (2020), with their initialisation."""

    OMEGA = 30

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([1, 32, 32, 32, 1]))
        for index, weight in enumerate(self.parameters()):
            if weight.ndim == 2:
                bound = math.sqrt(6 / weight.shape[1]) / self.OMEGA if index else 1 / weight.shape[1]
                nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = torch.sin(self.OMEGA * layer(x))
        return last(x)


def siren() -> Task:
    rng, grid = generator(1), np.linspace(-1, 1, 768)
    times = np.concatenate([grid[1::2], grid[::2]])[:, None]
    cycles, phases = np.geomspace(1, 40, 24), rng.uniform(0, 2 * np.pi, 24)
    signal = (np.sin(np.pi * cycles * times + phases) / np.sqrt(cycles)).sum(1, keepdims=True) / 4
    return on_rows(Siren, times, signal, held=384, batch_size=384, steps=240, loss=regression_loss)


class GridField(nn.Module):
    """Feature grids of several resolutions that start near zero, and a small MLP (Müller et al. 2022, unhashed)."""

    def __init__(self) -> None:
        super().__init__()
        self.grids = nn.ParameterList(torch.empty(1, 2, side, side).uniform_(-1e-4, 1e-4) for side in (8, 18, 40))
        self.decoder = mlp([6, 32, 1])

    def forward(self, points: Tensor) -> Tensor:
        features = [F.grid_sample(grid, points[None, None], align_corners=True)[0, :, 0] for grid in self.grids]
        return self.decoder(torch.cat(features).T)


def grid_field() -> Task:
    mosaic = data.fashion("t10k")[0][:25].view(5, 5, 14, 14).transpose(1, 2).reshape(1, 1, 70, 70)
    return on_rows(GridField, *pixels_of(mosaic, 224), held=2048, batch_size=128, steps=300, loss=regression_loss)


class Burgers(nn.Module):
    """A physics-informed network (Raissi et al. 2019) for u_t + u u_x = u_xx / 10, with u(x, 0) = -sin(pi x)."""

    def __init__(self) -> None:
        super().__init__()
        self.solution = mlp([2, 20, 20, 20, 1], nn.Tanh)
        for layer in self.solution.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, inside: Tensor, edge: Tensor, known: Tensor) -> Tensor:
        with torch.enable_grad():
            inside = inside.detach().requires_grad_()
            u = self.solution(inside)[:, 0]
            u_x, u_t = torch.autograd.grad(u.sum(), inside, create_graph=True)[0].unbind(1)
            u_xx = torch.autograd.grad(u_x.sum(), inside, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - u_xx / 10).square().mean() + F.mse_loss(self.solution(edge), known)


def pinn() -> Task:
    rng, size = generator(2), 20_000
    inside, edge = rng.uniform([-1, 0], [1, 1], (2, size, 2))
    initial = rng.rand(size) < 0.5
    edge[initial, 1], edge[~initial, 0] = 0, np.sign(edge[~initial, 0])
    known = np.where(initial, -np.sin(np.pi * edge[:, 0]), 0)[:, None]
    return on_rows(Burgers, inside, edge, known, held=1024, batch_size=64, steps=144)

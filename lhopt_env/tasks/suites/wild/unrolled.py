"""Models that are trained through a process of their own: growth, or learning."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task


class Automaton(nn.Module):
    """Mordvintsev et al. (2020): a picture grows from one cell, by a rule that all cells share. No cell dies.

    A cell sees its own channels and their Sobel gradients. The rule's last layer starts at zero.
    """

    SIDE, CHANNELS, TICKS = 7, 8, 8

    def __init__(self, picture: Tensor) -> None:
        super().__init__()
        self.hidden, self.change = nn.Linear(3 * self.CHANNELS, 48), nn.Linear(48, self.CHANNELS, bias=False)
        nn.init.zeros_(self.change.weight)
        # On so small a grid, filters are quickest as one matrix `[cells * filters, cells]`.
        same, up, down = (torch.ones(self.SIDE - abs(shift)).diag(shift) for shift in (0, 1, -1))
        slope, blur = (up - down) / 2, (up + 2 * same + down) / 4
        filters = [torch.kron(same, same), torch.kron(blur, slope), torch.kron(slope, blur)]
        self.filters, self.picture = nn.Buffer(torch.stack(filters, dim=1).flatten(0, 1)), nn.Buffer(picture.clone())
        self.seed = nn.Buffer(torch.zeros(self.SIDE**2, self.CHANNELS))
        self.seed[self.SIDE**2 // 2, 1:] = 1

    def perceive(self, state: Tensor) -> Tensor:
        """From `[examples, cells, channels]` to `[examples, cells, filters * channels]`."""
        return self.filters.expand(len(state), -1, -1).bmm(state).view(*state.shape[:2], -1)

    def forward(self, firing: Tensor) -> Tensor:
        """`firing` is `[examples, ticks, cells, 1]`: one where a cell is updated, and zero where it waits."""
        state = self.seed.expand(len(firing), -1, -1)
        for fires in firing.unbind(1):
            state = state.addcmul(fires, self.change(self.hidden(self.perceive(state)).relu()))
        return (state[:, :, 0] - self.picture).square().mean()


def cellular_automaton() -> Task:
    """The picture is of one garment. Three cells in four are updated at each tick."""
    picture = F.avg_pool2d(data.fashion("train")[0][1], 2).flatten()
    firing = 1.0 * (generator(27).rand(4096, Automaton.TICKS, Automaton.SIDE**2, 1) < 0.75)
    return on_rows(lambda: Automaton(picture), firing, held=256, batch_size=4, steps=140)


class MAML(nn.Module):
    """Finn et al. (2017): weights that fit a new sine wave after one gradient step, which is differentiated too."""

    SHOTS, INNER_RATE = 10, 0.01

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([1, 40, 40, 1]))

    @staticmethod
    def errors(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        """The sum over the waves of their mean squared errors. Every tensor has the waves on its first axis."""
        for index, (matrix, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            x = bias.baddbmm(x.relu() if index else x, matrix.mT)
        return F.mse_loss(x, y) * len(y)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Both are `[waves, points, 1]`. The first points are for the inner step, and the others judge it."""
        with torch.enable_grad():
            weights = [torch.atleast_2d(weight).expand(len(x), -1, -1) for weight in self.parameters()]
            inner = self.errors(weights, x[:, : self.SHOTS], y[:, : self.SHOTS])
            slopes = torch.autograd.grad(inner, weights, create_graph=self.training)
        adapted = [weight.sub(slope, alpha=self.INNER_RATE) for weight, slope in zip(weights, slopes, strict=True)]
        return self.errors(adapted, x[:, self.SHOTS :], y[:, self.SHOTS :]) / len(x)


def meta_learning() -> Task:
    rng, size = generator(28), 20_000
    amplitudes, phases = rng.uniform(0.1, 5, (size, 1, 1)), rng.uniform(0, np.pi, (size, 1, 1))
    x = rng.uniform(-5, 5, (size, 2 * MAML.SHOTS, 1))
    y = recorded(amplitudes * np.sin(x - phases))
    return on_rows(MAML, x, y, held=1024, batch_size=10, steps=240, held_batch_size=128)

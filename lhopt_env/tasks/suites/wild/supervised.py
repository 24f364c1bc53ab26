"""Supervised jobs whose data or length is unusual."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data, networks
from lhopt_env.tasks.suites.wild.shared import digits, generator, recorded
from lhopt_env.tasks.task import Task

classify = partial(on_rows, loss=models.classification_loss)
PAST, FUTURE = 32, 8


class InputNoise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.15 * torch.randn_like(x) if self.training else x


def noisy() -> Task:
    images, labels = digits()

    def network() -> nn.Module:
        return nn.Sequential(InputNoise(), models.mlp([64, 64, 64, 10]))

    return classify(network, images, labels, held=len(images) - 160, batch_size=32, steps=320)


class RandomFlip(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.where(torch.rand_like(images[:, :, :1, :1]) < 0.5, images.flip(-1)) if self.training else images


def augmented() -> Task:
    def network() -> nn.Module:
        return nn.Sequential(networks.RandomShift(), RandomFlip(), models.convnet([1, 12, 24], 14, 10, batch_norm=True))

    images, labels = data.fashion("t10k")
    return classify(network, images[:1280], labels[:1280], held=1024, batch_size=16, steps=120)


def logistic() -> Task:
    def zeros() -> nn.Module:
        layer = nn.Linear(196, 10)
        for weight in layer.parameters():
            nn.init.zeros_(weight)
        return layer

    images, labels = data.fashion("train")
    return classify(zeros, images.flatten(1), labels, held=4096, batch_size=64, steps=400)


def short() -> Task:
    network = partial(models.convnet, [1, 16, 32], 14, 10)
    return classify(network, *data.fashion("t10k"), held=1024, batch_size=64, steps=24)


def table() -> Task:
    """Prices of houses in thousands, from columns as they were recorded: some below one, and some in hundreds."""
    rng, size = generator(6), 20_000
    rows = rng.uniform([30, 0, 0, 0, 1, 0], [300, 900, 100, 30, 8, 0.3], (size, 6))
    area, garden, age, distance, rooms, tax = rows.T
    worth = 3 * area * np.exp(-distance / 25) + 5 * np.sqrt(garden) + 2 * abs(age - 60) + 15 * rooms
    target = worth * (1 - tax) + 10 * rng.randn(size)
    network, loss = partial(models.mlp, [6, 64, 32, 1]), models.regression_loss
    return on_rows(network, rows, target[:, None], held=2048, batch_size=64, steps=400, loss=loss)


class NBeats(nn.Module):
    """Oreshkin et al. (2020): each block explains part of the past and adds to the forecast. The loss is absolute."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(models.mlp([PAST, 48, 48, PAST + FUTURE]) for _ in range(2))

    def forward(self, windows: Tensor) -> Tensor:
        past, missed = (windows / windows[:, :PAST].mean(1, keepdim=True) - 1).split(PAST, dim=1)
        for block in self.blocks:
            backcast, forecast = block(past).split(PAST, dim=1)
            past, missed = past - backcast, missed - forecast
        return F.l1_loss(missed, torch.zeros_like(missed))


def forecast() -> Task:
    """Series that each have a level, a trend, a season of their own length and heavy-tailed noise."""
    rng, size, times = generator(7), 20_000, np.arange(PAST + FUTURE)
    phases = 2 * np.pi * (times / rng.choice([4, 6, 7, 12, 24], (size, 1)) + rng.rand(size, 1))
    season = 0.4 * rng.rand(size, 1) * np.sin(phases) + 0.1 * rng.randn(size, 1) * np.cos(2 * phases)
    logs = 3 * rng.rand(size, 1) + 0.008 * rng.randn(size, 1) * times + season + 0.02 * rng.standard_t(4, season.shape)
    return on_rows(NBeats, np.exp(logs), held=2048, batch_size=32, steps=240)


def long() -> Task:
    """A noisy sum of plane waves, whose short ones take long to learn. No row is seen twice, even at 8x the steps."""
    rng, waves, held, batch_size, steps = generator(10), 24, 4096, 8, 30_000
    directions, phases = rng.randn(8, waves) * np.geomspace(0.5, 1.8, waves), rng.uniform(0, 2 * np.pi, waves)
    heights, rows = np.arange(1, waves + 1) ** -0.5, rng.uniform(-1, 1, (held + 8 * steps * batch_size, 8))
    signal = np.concatenate([np.sin(part @ directions + phases) @ heights for part in np.array_split(rows, 256)])
    target = recorded(signal + 0.05 * rng.randn(len(rows)))[:, None]
    network, loss = partial(models.mlp, [8, 256, 1]), models.regression_loss
    return on_rows(network, rows, target, held=held, batch_size=batch_size, steps=steps, loss=loss)

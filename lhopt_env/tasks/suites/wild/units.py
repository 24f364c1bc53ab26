"""Classifiers whose units are vectors, or whole numbers of two bits."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.task import Task


def squash(vectors: Tensor) -> Tensor:
    """Keeps the direction along the last axis, and turns a length n into n^2 / (1 + n^2)."""
    length = vectors.norm(dim=-1, keepdim=True)
    return vectors * (length / (1 + length.square()))


class CapsuleNet(nn.Module):
    """Sabour et al. (2017), with routing by agreement and the margin loss, and without the decoder."""

    SIZE, ROUNDS = 8, 3

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.primary = nn.Conv2d(1, 16, 5, stride=2), nn.Conv2d(16, 4 * self.SIZE, 3, stride=2)
        self.transforms = nn.Parameter(0.1 * torch.randn(16, self.SIZE, 10 * self.SIZE))

    def route(self, votes: Tensor) -> Tensor:
        """From `[examples, classes, capsules, size]` to `[examples, classes, size]`. The routing passes no gradient."""
        fixed, agreement = votes.detach(), torch.zeros_like(votes[..., :1])
        for _ in range(self.ROUNDS - 1):
            agreement = agreement + (fixed * squash((agreement.softmax(1) * fixed).sum(2, keepdim=True))).sum(3, True)
        return squash((agreement.softmax(1) * votes).sum(2))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.primary(self.stem(images).relu()).permute(2, 3, 0, 1).unflatten(3, (-1, self.SIZE))
        votes = squash(features.transpose(2, 3).flatten(0, 2)) @ self.transforms
        lengths = self.route(votes.unflatten(2, (10, self.SIZE)).permute(1, 2, 0, 3).contiguous()).norm(dim=2)
        present, absent = (0.9 - lengths).relu().square(), (lengths - 0.1).relu().square() / 2
        return torch.where(F.one_hot(labels, 10) > 0, present, absent).sum(1).mean()


def capsules() -> Task:
    return on_rows(CapsuleNet, *data.fashion("train"), held=2048, batch_size=24, steps=160, held_batch_size=256)


class Quantiser(nn.Module):
    """Esser et al. (2020): rounds to `low` to `high` learned steps, and passes the gradient straight through.

    The step starts from the mean `magnitude` of the values, and its gradient shrinks with their `count`.
    """

    def __init__(self, low: int, high: int, magnitude: float, count: int) -> None:
        super().__init__()
        self.low, self.high, self.damping = low, high, 1 / math.sqrt(count * high)
        self.step = nn.Parameter(torch.tensor(2 * magnitude / math.sqrt(high)))

    def forward(self, x: Tensor) -> Tensor:
        step = self.step.detach().lerp(self.step, self.damping).abs()
        levels = x / step
        rounded = levels.detach().round()
        # The range is judged after rounding. Batch norm puts some values exactly on its edge, where CPUs would differ.
        kept = rounded.clamp(self.low, self.high)
        return (kept + (kept == rounded) * (levels - levels.detach())) * step


class QuantisedLayer(nn.Module):
    """Two bits for each weight and for each output, with batch norm between them."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in) * math.sqrt(2 / fan_in))
        self.weights = Quantiser(-2, 1, self.weight.abs().mean().item(), self.weight.numel())
        # The mean of a rectified standard normal is 0.4.
        self.norm, self.outputs = nn.BatchNorm1d(fan_out), Quantiser(0, 3, 0.4, fan_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs(self.norm(F.linear(x, self.weights(self.weight))))


def quantised() -> Task:
    """The last layer keeps its full precision, as is usual."""

    def model() -> nn.Module:
        return nn.Sequential(nn.Flatten(), QuantisedLayer(196, 48), QuantisedLayer(48, 48), nn.Linear(48, 10))

    return on_rows(model, *data.fashion("train"), held=4096, batch_size=48, steps=280, loss=models.classification_loss)

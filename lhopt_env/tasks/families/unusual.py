"""Families that differ from the basic ones in kind: missing roles, unusual starts, whole batches and odd scales."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.families import basic, synthetic
from lhopt_env.tasks.families.drawing import FRESH, VALIDATION, Blueprint, draw_task
from lhopt_env.tasks.families.samples import integers, log_uniform, noise, normal, pick, table, variant, zipf
from lhopt_env.tasks.families.synthetic import CLASSES, SIDE
from lhopt_env.tasks.models import absolute_loss, classification_loss, mlp, own_loss, regression_loss
from lhopt_env.tasks.task import Task

WORDS = 600


def _starting_at(task: Task, scale: float = 1.0, **weights: Tensor) -> Task:
    assert isinstance(task.model, Blueprint)
    return replace(task, model=replace(task.model, scale=scale, weights=weights or None))


def _whole_batch(task: Task, examples: int) -> Task:
    assert isinstance(task.train, Examples)
    return replace(task, train=Examples(tuple(t[:examples] for t in task.train.tensors), examples, shuffle=False))


class _Sines(nn.Module):
    """A sine network whose weights are stored `unit` times smaller than it uses them."""

    def __init__(self, widths: tuple[int, ...], unit: float) -> None:
        super().__init__()
        self.unit, self.layers = unit, nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        for index, weight in enumerate(list(self.parameters())[::2]):
            nn.init.uniform_(weight, *np.array([-1, 1]) * ((6 / weight.shape[1]) ** 0.5 if index else 12) / unit)

    def forward(self, x: Tensor) -> Tensor:
        for layer in list(self.layers)[:-1]:
            x = torch.sin(self.unit * layer(x))
        return self.layers[-1](x)


def field(rng: np.random.Generator) -> Task:
    """Sine and tanh networks that fit a smooth function with no noise, in small batches or in one whole batch."""
    shapes = (
        Blueprint(_Sines, ((1, 24, 24, 1), 20.0)),
        Blueprint(_Sines, ((2, 24, 24, 24, 1), 12.0)),
        Blueprint(mlp, ((2, 24, 24, 24, 1), nn.Tanh)),
    )
    model = pick(rng, shapes)
    inputs, whole = model.arguments[0][0], rng.random() < 0.5
    points = torch.from_numpy(rng.uniform(-1, 1, (8192, inputs)).astype(np.float32))
    highest = log_uniform(rng, 1, 2.5) * (1 if model.build is mlp else 8 if inputs == 1 else 1.5)
    values = torch.sin(points @ normal(rng, inputs, 12) * highest + 6 * normal(rng, 12)) @ normal(rng, 12, 1) / 8
    task = draw_task(rng, model, regression_loss, (points, values), 192, 700, passes=FRESH)
    return _whole_batch(_starting_at(task), 192) if whole and inputs == 1 else _starting_at(task)


class _Factors(nn.Module):
    def __init__(self, rows: int, columns: int, rank: int) -> None:
        super().__init__()
        self.rows, self.columns = nn.Embedding(rows, rank), nn.Embedding(columns, rank)

    def forward(self, row: Tensor, column: Tensor, value: Tensor) -> Tensor:
        return F.mse_loss((self.rows(row) * self.columns(column)).sum(1), value)


def factors(rng: np.random.Generator) -> Task:
    """Matrix factorisation, which has only embeddings. They start at any size from 0.001 to 1."""
    rows, columns, rank, batch_size = pick(rng, ((80, 60, 8, 64), (320, 280, 6, 128)))
    matrix = normal(rng, rows, rank) * torch.arange(1, rank + 1) ** -0.7 @ normal(rng, rank, columns)
    matrix = (matrix + noise(rng, matrix, 0.1, 0.6)) * log_uniform(rng, 0.3, 2)
    known = torch.from_numpy(rng.permutation(rows * columns))
    data = (known // columns, known % columns, matrix.flatten()[known])
    model = Blueprint(_Factors, (rows, columns, rank))
    task = draw_task(rng, model, own_loss, data, batch_size, 1200, least_steps=300, passes=FRESH)
    return _starting_at(task, log_uniform(rng, 0.001, 1))


class _Bag(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 12), nn.Linear(12, CLASSES, bias)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.words(words).mean(1))


def bag(rng: np.random.Generator) -> Task:
    """Classifiers of bags of words, most of them rare. They have no hidden matrix."""
    words = zipf(rng, WORDS, rng.uniform(0.6, 1.2), 30_000, 6)
    scores = normal(rng, WORDS, CLASSES)[words].mean(1)
    data = (words, (scores + noise(rng, scores, 0.1, 0.4)).argmax(1))
    model = Blueprint(_Bag, (bool(rng.integers(2)),))
    task = draw_task(rng, model, classification_loss, data, 32, 900, passes=FRESH)
    head = {"head.weight": torch.zeros(CLASSES, 12)} if rng.random() < 0.5 else {}
    return _starting_at(task, log_uniform(rng, 0.03, 1), **head)


def linear(rng: np.random.Generator) -> Task:
    """Logistic regression on drawings, from zeros or from a random start, with pixels in any unit."""
    drawings, labels = synthetic.glyphs(variant(rng))
    data = (drawings.flatten(1) * log_uniform(rng, 0.2, 10), labels)
    model = Blueprint(nn.Linear, (SIDE**2, CLASSES))
    task = draw_task(rng, model, classification_loss, data, 32, 1000, passes=FRESH)
    zeros = {"weight": torch.zeros(CLASSES, SIDE**2), "bias": torch.zeros(CLASSES)}
    return _starting_at(task, 1.0, **zeros) if rng.random() < 0.6 else task


def unscaled(rng: np.random.Generator) -> Task:
    """Regression, squared or absolute, on tables whose columns and targets have units of their own."""
    inputs, targets, _ = table(rng, 16)
    units = log_uniform(rng, 0.1, 30) * (normal(rng, 16) * rng.uniform(0, 2)).exp()
    targets = (targets + noise(rng, targets, 0.03, 0.4) + 3 * rng.random()) * log_uniform(rng, 0.03, 100)
    model, loss = Blueprint(mlp, ((16, 32, 24, CLASSES),)), pick(rng, (regression_loss, absolute_loss))
    return draw_task(rng, model, loss, (inputs * units, targets), 32, 900, passes=FRESH)


def few_labels(rng: np.random.Generator) -> Task:
    """Classifiers that see one whole batch of a few dozen examples with weak features, and can only overfit."""
    labels = torch.arange(VALIDATION + 256) % CLASSES
    features = normal(rng, CLASSES, 64)[labels] * log_uniform(rng, 0.3, 0.7) + normal(rng, len(labels), 64)
    model = Blueprint(mlp, pick(rng, (((64, 16, CLASSES), nn.ReLU, None, False), ((64, 24, 24, CLASSES),))))
    data = (features * log_uniform(rng, 0.01, 1), labels)
    task = draw_task(rng, model, classification_loss, data, 64, 600, least_steps=100, passes=FRESH)
    return _whole_batch(task, 64)


def augmented(rng: np.random.Generator) -> Task:
    """Classifiers of a few hundred drawings that get new noise on each pass, so that no example is seen to repeat."""
    drawings, labels = synthetic.glyphs(variant(rng))
    chosen = VALIDATION + integers(rng, int(log_uniform(rng, 100, 1500)), 24_000)
    noisy = drawings[chosen] + noise(rng, drawings[chosen], 0.05, 0.5) * drawings.std()
    data = (torch.cat([drawings[:VALIDATION], noisy]).flatten(1), torch.cat([labels[:VALIDATION], labels[chosen]]))
    model = Blueprint(mlp, ((SIDE**2, 48, 32, CLASSES), nn.ReLU))
    return draw_task(rng, model, classification_loss, data, 32, 740, least_steps=250, passes=FRESH)


def short(rng: np.random.Generator) -> Task:
    """The basic families, cut to between 10 and 100 steps."""
    family = pick(rng, (basic.classification, basic.regression, basic.autoencoder, basic.transformer))
    return replace(family(rng), steps=int(log_uniform(rng, 10, 100)))


def rescaled(rng: np.random.Generator) -> Task:
    """Classifiers and regressions whose matrices start up to 200 times too small, or up to 8 times too large."""
    task = pick(rng, (basic.classification, basic.regression))(rng)
    return replace(_starting_at(task, log_uniform(rng, 0.005, 8)), steps=min(task.steps, 600))


KINDS = (field, factors, bag, linear, unscaled, few_labels, augmented, short, rescaled)

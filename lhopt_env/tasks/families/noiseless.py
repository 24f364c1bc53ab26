"""Families whose targets have little or no noise, and whose models are large enough to fit them.

Their loss can go on falling, so a rate or a decay that is too high costs a multiple of it. On noisy targets it would
cost a few per cent.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks.families.drawing import VALIDATION, Blueprint, in_batches, in_one_batch
from lhopt_env.tasks.families.samples import log_uniform, noise, normal, pick, uniform
from lhopt_env.tasks.families.synthetic import CLASSES, ROWS
from lhopt_env.tasks.models import classification_loss, mlp, regression_loss
from lhopt_env.tasks.task import Task

_SURROGATES: tuple[Any, ...] = (
    ((3, 160, 1), nn.ReLU, 8),
    ((6, 96, 2), nn.ReLU, 16),
    ((4, 32, 32, 1), nn.ReLU, 16),
    ((6, 24, 24, 2), nn.SiLU, 32),
    ((3, 24, 24, 1), nn.Tanh, 16),
)
_CLASSIFIERS: tuple[Any, ...] = (((5, 96, 4), nn.ReLU, 16), ((10, 32, 32, CLASSES), nn.SiLU, 16))
_CURVE_FITTERS: tuple[Any, ...] = (((1, 64, 1), nn.ReLU), ((1, 20, 20, 1), nn.Tanh), ((2, 20, 20, 1), nn.SiLU))


@cache
def _points(dimensions: int) -> Tensor:
    """`[8 * ROWS, dimensions]`, uniform with a variance of 1."""
    return (uniform(np.random.default_rng([13, dimensions]), 8 * ROWS, dimensions) - 0.5) * 12**0.5


def _smooth(rng: np.random.Generator, points: Tensor, outputs: int) -> Tensor:
    """`[points, outputs]`: a random function with a variance of 1, made of a few bumps or steps of any steepness."""
    units, dimensions = round(log_uniform(rng, 4, 24)), points.shape[1]
    sums = points @ normal(rng, dimensions, units) * log_uniform(rng, 0.7, 2.5) / dimensions**0.5 + normal(rng, units)
    values = (sums.tanh() if rng.random() < 0.5 else (-sums.square()).exp()) @ normal(rng, units, outputs)
    return (values - values.mean(0)) / values.std(0)


def _some_points(rng: np.random.Generator, dimensions: int) -> Tensor:
    """Often so few that a run goes over them many times, though that need not overfit. Otherwise all."""
    points = _points(dimensions)
    return points[: VALIDATION + round(log_uniform(rng, 1000, ROWS))] if rng.random() < 0.6 else points


def _as_inputs(rng: np.random.Generator, points: Tensor) -> Tensor:
    return points * log_uniform(rng, 0.4, 1.5) + (rng.random() < 0.3)


def surrogate(rng: np.random.Generator) -> Task:
    """Wide or deep MLPs learn a smooth function of a few inputs, as a surrogate learns a simulation's results."""
    widths, activation, batch_size = pick(rng, _SURROGATES)
    points = _some_points(rng, widths[0])
    values = _smooth(rng, points, widths[-1])
    data = (_as_inputs(rng, points), values + noise(rng, values, 0.002, 0.1))
    return in_batches(Blueprint(mlp, (widths, activation)), regression_loss, data, batch_size)


def separable(rng: np.random.Generator) -> Task:
    """Classifiers whose labels follow from the inputs without error, so that the weights should keep growing."""
    widths, activation, batch_size = pick(rng, _CLASSIFIERS)
    points = _some_points(rng, widths[0])
    data = (_as_inputs(rng, points), _smooth(rng, points, widths[-1]).argmax(1))
    return in_batches(Blueprint(mlp, (widths, activation)), classification_loss, data, batch_size)


def interpolation(rng: np.random.Generator) -> Task:
    """One whole batch samples a curve or a surface so densely that fitting it exactly is best."""
    widths, activation = pick(rng, _CURVE_FITTERS)
    size = 64 * widths[0]
    points = _points(widths[0])[torch.from_numpy(rng.choice(ROWS, size + 256))]
    # The batch reaches a little further than the points that validate, so that none of those is extrapolated.
    points[size:] *= 0.85
    data = (points, _smooth(rng, points, 1))
    return in_one_batch(Blueprint(mlp, (widths, activation)), regression_loss, data, size)


KINDS = (surrogate, separable, interpolation)

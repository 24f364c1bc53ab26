"""Families of the commonest small jobs. They are the tasks of `LHOpt-v0`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from lhopt_env.tasks import models
from lhopt_env.tasks.families import synthetic
from lhopt_env.tasks.families.drawing import VALIDATION, Blueprint, draw_task, pretrained_mlp
from lhopt_env.tasks.families.samples import log_uniform, noise, noisy_labels, noisy_values, pick, variant
from lhopt_env.tasks.families.synthetic import CLASSES, LETTERS
from lhopt_env.tasks.models import classification_loss, mlp, next_token_loss, own_loss, regression_loss
from lhopt_env.tasks.task import Task

_MLPS: tuple[Any, ...] = (
    ((16, 24, CLASSES), nn.ReLU, None, 16),
    ((32, 32, 32, CLASSES), nn.ReLU, None, 64),
    ((16, 16, 16, 16, 16, CLASSES), nn.Tanh, None, 32),
    ((32, 24, 24, 24, CLASSES), nn.SiLU, nn.LayerNorm, 32),
    ((32, 48, 24, CLASSES), nn.ReLU, nn.BatchNorm1d, 32),
    ((16, 24, 24, CLASSES), nn.ReLU, None, 128),
    ((32, CLASSES), nn.ReLU, None, 16),
)


def classification(rng: np.random.Generator) -> Task:
    """MLPs that learn a random teacher's noisy labels."""
    *arguments, batch_size = pick(rng, _MLPS)
    data = noisy_labels(rng, arguments[0][0], 0.05, 0.8)
    return draw_task(rng, Blueprint(mlp, tuple(arguments)), classification_loss, data, batch_size, 1500)


def regression(rng: np.random.Generator) -> Task:
    """MLPs that learn a random teacher's noisy values."""
    *arguments, batch_size = pick(rng, _MLPS[:4])
    data = noisy_values(rng, arguments[0][0], 0.03, 0.7)
    return draw_task(rng, Blueprint(mlp, tuple(arguments)), regression_loss, data, batch_size, 1500)


def autoencoder(rng: np.random.Generator) -> Task:
    """Autoencoders of patches of photographs."""
    widths, activation, batch_size = pick(
        rng, (((64, 24, 8, 24, 64), nn.ReLU, 32), ((64, 32, 16, 32, 64), nn.Tanh, 64))
    )
    images = synthetic.patches(variant(rng))[0][:, 1].flatten(1)
    model = Blueprint(mlp, (widths, activation))
    return draw_task(rng, model, regression_loss, (images,), batch_size, 800)


def convolution(rng: np.random.Generator) -> Task:
    """Convolutional nets, with and without batch norm, that place a patch in its photograph."""
    shapes = (((3, 8, 16), False, 32), ((3, 8, 16), True, 32), ((3, 8, 16, 24), True, 16))
    channels, batch_norm, batch_size = pick(rng, shapes)
    model = Blueprint(models.convnet, (channels, 8, CLASSES, batch_norm))
    data = synthetic.patches(variant(rng))
    return draw_task(rng, model, classification_loss, data, batch_size, 700)


def _language(rng: np.random.Generator, model: Blueprint, length: int, batch_size: int) -> Task:
    windows = synthetic.text(variant(rng)).unfold(0, length + 1, length)
    return draw_task(rng, model, next_token_loss, (windows,), batch_size, 700, 3 * VALIDATION // length)


def recurrent(rng: np.random.Generator) -> Task:
    """GRU and LSTM language models on an invented language."""
    shapes = ((12, 24, nn.GRU, 8, 16), (16, 16, nn.GRU, 6, 8), (12, 20, nn.LSTM, 8, 16))
    embedding, width, cell, length, batch_size = pick(rng, shapes)
    return _language(rng, Blueprint(models.RecurrentLM, (LETTERS, embedding, width, cell)), length, batch_size)


def transformer(rng: np.random.Generator) -> Task:
    """Pre-norm, post-norm and tied transformer language models on an invented language."""
    shapes = ((16, 1, True, False, 16), (16, 2, True, True, 8), (16, 2, False, False, 8), (24, 1, True, True, 16))
    width, depth, pre_norm, tied, batch_size = pick(rng, shapes)
    model = Blueprint(models.TransformerLM, (LETTERS, 8, width, depth, 2, 2, pre_norm, tied))
    return _language(rng, model, 8, batch_size)


def quadratic(rng: np.random.Generator) -> Task:
    """Noisy quadratics, which have no matrix."""
    centres = noise(rng, torch.empty(8192, 64), 0.03, 1)
    curvature = torch.arange(1, 65) ** -float(rng.uniform(0, 1.5))
    model = Blueprint(_flat_quadratic, (64,), weights={"curvature": curvature})
    return draw_task(rng, model, own_loss, (centres,), 8, 1500)


def _flat_quadratic(size: int) -> nn.Module:
    return models.Quadratic(torch.ones(size))


def fine_tuning(rng: np.random.Generator) -> Task:
    """Pretrained MLPs that adapt to a related problem, from little data."""
    model = Blueprint(mlp, pick(rng, (_MLPS[1], _MLPS[3]))[:3])
    inputs, known, new = synthetic.table(which := variant(rng), 32)
    weights = pretrained_mlp(model, which, 600)
    if rng.random() < 0.5:
        head = list(weights)[-2:]
        weights = {name: tensor for name, tensor in weights.items() if name not in head}
    labels = (known + new * rng.uniform(0.1, 0.7) + noise(rng, new, 0.05, 0.4)).argmax(1)
    rows = VALIDATION + int(log_uniform(rng, 400, 4000))
    data = (inputs[:rows], labels[:rows])
    return draw_task(rng, replace(model, weights=weights), classification_loss, data, 16, 500)


KINDS = (classification, regression, autoencoder, convolution, recurrent, transformer, quadratic, fine_tuning)

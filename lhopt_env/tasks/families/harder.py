"""Families that are larger, longer or more treacherous than the basic ones."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor, nn

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.families import synthetic
from lhopt_env.tasks.families.drawing import FRESH, VALIDATION, Blueprint, draw_task, pretrain
from lhopt_env.tasks.families.samples import log_uniform, noisy_values, pick, variant
from lhopt_env.tasks.families.synthetic import CLASSES, SIDE, SYMBOLS, VARIANTS
from lhopt_env.tasks.models import classification_loss, mlp, next_token_loss, regression_loss
from lhopt_env.tasks.task import Task

LENGTH = 16
HELD_PASSAGES = 256

_MLPS: tuple[Any, ...] = (
    ((SIDE**2, 48, 32, CLASSES), nn.ReLU, 32),
    ((SIDE**2, 48, 32, 32, CLASSES), nn.Tanh, 64),
    ((SIDE**2, 64, CLASSES), nn.ReLU, 16),
)
_TRANSFORMER = Blueprint(models.TransformerLM, (SYMBOLS, LENGTH, 32, 1, 2, 2, True, False))


def _code(rng: np.random.Generator) -> Tensor:
    return synthetic.code(variant(rng), LENGTH)


def images(rng: np.random.Generator) -> Task:
    """MLPs on drawings of invented letters, for up to 4,000 steps. A third get pixels in an unsuitable unit."""
    *arguments, batch_size = pick(rng, _MLPS)
    drawings, labels = synthetic.glyphs(variant(rng))
    data = (drawings.flatten(1) * (log_uniform(rng, 3, 300) if rng.random() < 1 / 3 else 1), labels)
    model = Blueprint(mlp, tuple(arguments))
    return draw_task(rng, model, classification_loss, data, batch_size, 4000, 2048, passes=FRESH)


def residual(rng: np.random.Generator) -> Task:
    """Convolutional nets, plain and residual, on drawings of invented letters."""
    shapes = (
        (Blueprint(models.convnet, ((1, 8, 16, 24), SIDE, CLASSES)), 24),
        (Blueprint(models.residual_convnet, (12, CLASSES)), 16),
    )
    model, batch_size = pick(rng, shapes)
    data = synthetic.glyphs(variant(rng))
    return draw_task(rng, model, classification_loss, data, batch_size, 900, least_steps=250, passes=FRESH)


def code(rng: np.random.Generator) -> Task:
    """Recurrent and transformer language models on the characters of Python's standard library."""
    shapes = (
        (Blueprint(models.RecurrentLM, (SYMBOLS, 16, 32, nn.GRU)), 12),
        (Blueprint(models.RecurrentLM, (SYMBOLS, 16, 32, nn.LSTM)), 12),
        (_TRANSFORMER, 16),
        (Blueprint(models.TransformerLM, (SYMBOLS, LENGTH, 24, 2, 2, 2, False, False)), 8),
        (Blueprint(models.TransformerLM, (SYMBOLS, LENGTH, 24, 2, 2, 2, True, True)), 8),
    )
    model, batch_size = pick(rng, shapes)
    data = (_code(rng),)
    return draw_task(rng, model, next_token_loss, data, batch_size, 900, HELD_PASSAGES, least_steps=250, passes=FRESH)


def repetition(rng: np.random.Generator) -> Task:
    """Classifiers, regressions and language models that make 3 to 300 passes over little data."""
    kind, passes = rng.random(), log_uniform(rng, 3, 300)
    data: tuple[Tensor, ...]
    if kind < 0.55:
        *arguments, batch_size = pick(rng, _MLPS)
        drawings, labels = synthetic.glyphs(variant(rng))
        model, loss, most = Blueprint(mlp, tuple(arguments)), classification_loss, 3000
        data = (drawings.flatten(1), labels)
    elif kind < 0.7:
        model, loss = Blueprint(models.convnet, ((1, 8, 16), SIDE, CLASSES, True)), classification_loss
        data, batch_size, most = synthetic.glyphs(variant(rng)), 32, 1200
    elif kind < 0.88:
        model, loss = Blueprint(mlp, ((32, 32, 32, CLASSES), nn.ReLU)), regression_loss
        data, batch_size, most = noisy_values(rng, 32, 0.03, 1.5), 32, 2000
    else:
        model, loss, data, batch_size, most = _TRANSFORMER, next_token_loss, (_code(rng),), 16, 900
    held = HELD_PASSAGES if model is _TRANSFORMER else 2 * VALIDATION
    return draw_task(rng, model, loss, data, batch_size, most, held, least_steps=400, passes=passes)


@cache
def _pretrained() -> dict[str, Tensor]:
    passages = Examples((synthetic.code(0, LENGTH),), 32)
    return pretrain(Task(_TRANSFORMER, next_token_loss, passages, steps=1000), 0, 0.02)


def adaptation(rng: np.random.Generator) -> Task:
    """A pretrained transformer that adapts to other source code in a short run. One in four has a new head."""
    new_head = rng.random() < 1 / 4
    weights = {name: tensor for name, tensor in _pretrained().items() if not (new_head and name.startswith("head"))}
    data = (synthetic.code(int(rng.integers(1, VARIANTS)), LENGTH),)
    passes = log_uniform(rng, 2, 10) if rng.random() < 1 / 3 else FRESH
    model, batch_size = replace(_TRANSFORMER, weights=weights), pick(rng, (2, 16))
    task = draw_task(rng, model, next_token_loss, data, batch_size, 500, 512, least_steps=70, passes=passes)
    # A rate that the user gives would lift the ceiling.
    return replace(task, lr=None)


KINDS = (images, residual, code, repetition, adaptation)

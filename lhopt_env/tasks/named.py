"""Small named tasks on data that scikit-learn and Python ship. A builder's docstring is its line in `lhopt tasks`."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import digits, on_rows
from lhopt_env.tasks.task import Task

LETTERS, LENGTH = 32, 8


def _task(model: Any, loss: Any, *columns: Any, held: int = 256, batch_size: int = 32, steps: int = 400) -> Task:
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0)).numpy()
    return on_rows(model, *(each[order] for each in columns), held=held, batch_size=batch_size, steps=steps, loss=loss)


def _on_documentation(model: Callable[[], nn.Module]) -> Task:
    """The language reference that ships with Python, by character. It differs a little between Python versions."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    ids = {letter: index + 1 for index, (letter, _) in enumerate(Counter(text).most_common(LETTERS - 1))}
    tokens = torch.tensor([ids.get(letter, 0) for letter in text])
    return _task(model, models.next_token_loss, tokens.unfold(0, LENGTH + 1, LENGTH), held=128, batch_size=4)


def digits_mlp() -> Task:
    """An MLP that classifies handwritten digits."""
    return _task(partial(models.mlp, (64, 32, 32, 10)), models.classification_loss, *digits())


def digits_conv() -> Task:
    """A convolutional net that classifies handwritten digits."""
    (images, labels), model = digits(), partial(models.convnet, (1, 8, 32), 8, 10)
    return _task(model, models.classification_loss, images.reshape(-1, 1, 8, 8), labels)


def diabetes_mlp() -> Task:
    """An MLP that predicts the course of diabetes (Efron et al. 2004), from so few patients that it can overfit."""
    from sklearn.datasets import load_diabetes

    columns = (torch.tensor(array).float().view(len(array), -1) for array in load_diabetes(return_X_y=True))
    data = ((column - column.mean(0)) / column.std(0) for column in columns)
    return _task(partial(models.mlp, (10, 16, 1)), models.regression_loss, *data, held=128, steps=150)


def docs_gru() -> Task:
    """A GRU language model on the characters of Python's language reference."""
    return _on_documentation(partial(models.RecurrentLM, LETTERS, 16, 20))


def docs_transformer() -> Task:
    """A transformer language model on the characters of Python's language reference."""
    return _on_documentation(partial(models.TransformerLM, LETTERS, LENGTH, 16, 1, expansion=2))


def noisy_quadratic() -> Task:
    """A quadratic with curvatures from 1 to 1/100, whose minimum each example moves at random."""
    centres = torch.randn(4096 + 256, 100, generator=torch.Generator().manual_seed(0)) * 0.3
    return _task(partial(models.Quadratic, 1 / torch.arange(1, 101)), models.own_loss, centres, batch_size=4)


NAMED_TASKS: dict[str, Callable[[], Task]] = {
    builder.__name__.replace("_", "-"): cache(builder)
    for builder in (digits_mlp, digits_conv, diabetes_mlp, docs_gru, docs_transformer, noisy_quadratic)
}

"""Small named tasks on data that scikit-learn and Python ship. A builder's docstring is its line in `lhopt tasks`."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.task import Task

LETTERS = 32


def _split(tensors: tuple[Tensor, ...], validation: int, batch_size: int) -> tuple[Examples, Examples]:
    order = torch.randperm(len(tensors[0]), generator=torch.Generator().manual_seed(0))
    train = Examples(tuple(tensor[order[validation:]] for tensor in tensors), batch_size)
    return train, held_out(*(tensor[order[:validation]] for tensor in tensors))


def _digits(*shape: int) -> tuple[Examples, Examples]:
    """Alpaydin and Kaynak's 8x8 handwritten digits."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return _split((torch.tensor(images / 16).float().view(-1, *shape), torch.tensor(labels)), 256, 32)


def _documentation(length: int, batch_size: int) -> tuple[Examples, Examples]:
    """The language reference that ships with Python, by character. It differs a little between Python versions."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    ids = {letter: index + 1 for index, (letter, _) in enumerate(Counter(text).most_common(LETTERS - 1))}
    tokens = torch.tensor([ids.get(letter, 0) for letter in text])
    return _split((tokens.unfold(0, length + 1, length),), 1024 // length, batch_size)


def digits_mlp() -> Task:
    """An MLP that classifies handwritten digits."""
    model = partial(models.mlp, (64, 32, 32, 10))
    return Task(model, models.classification_loss, *_digits(64), steps=400, name="digits-mlp")


def digits_conv() -> Task:
    """A convolutional net that classifies handwritten digits."""
    model = partial(models.convnet, (1, 8, 32), 8, 10)
    return Task(model, models.classification_loss, *_digits(1, 8, 8), steps=400, name="digits-conv")


def diabetes_mlp() -> Task:
    """An MLP that predicts the course of diabetes (Efron et al. 2004), from so few patients that it can overfit."""
    from sklearn.datasets import load_diabetes

    columns = (torch.tensor(array).float().view(len(array), -1) for array in load_diabetes(return_X_y=True))
    data = _split(tuple((column - column.mean(0)) / column.std(0) for column in columns), 128, 32)
    return Task(partial(models.mlp, (10, 16, 1)), models.regression_loss, *data, steps=150, name="diabetes-mlp")


def docs_gru() -> Task:
    """A GRU language model on the characters of Python's language reference."""
    model = partial(models.RecurrentLM, LETTERS, 16, 20)
    return Task(model, models.next_token_loss, *_documentation(8, 4), steps=400, name="docs-gru")


def docs_transformer() -> Task:
    """A transformer language model on the characters of Python's language reference."""
    model = partial(models.TransformerLM, LETTERS, 8, 16, 1, expansion=2)
    return Task(model, models.next_token_loss, *_documentation(8, 4), steps=400, name="docs-transformer")


def noisy_quadratic() -> Task:
    """A quadratic with curvatures from 1 to 1/100, whose minimum each example moves at random."""
    centres = torch.randn(4096 + 256, 100, generator=torch.Generator().manual_seed(0)) * 0.3
    model = partial(models.Quadratic, 1 / torch.arange(1, 101))
    return Task(model, models.own_loss, *_split((centres,), 256, 4), steps=400, name="noisy-quadratic")


NAMED_TASKS: dict[str, Callable[[], Task]] = {
    builder.__name__.replace("_", "-"): cache(builder)
    for builder in (digits_mlp, digits_conv, diabetes_mlp, docs_gru, docs_transformer, noisy_quadratic)
}

"""The jobs of `LHOptMini-v0`: real training, so small that an episode takes about a tenth of a second.

A task is a job and a starting rate. Changing either makes the stored references stale, and needs a new id. At this
size each tensor costs more than its arithmetic, so a constant input takes the place of the biases.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, wraps

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models, rows
from lhopt_env.tasks.task import DeterministicTask, Task

MINI = "mini"
STEPS, ROWS, VALIDATION = 64, 2304, 256


def _job(model: Callable[[], nn.Module], loss: Callable[..., Tensor], batch_size: int, *arrays: np.ndarray) -> Task:
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    shuffled = (array[order] for array in arrays)
    task = rows.on_rows(model, *shuffled, held=VALIDATION, batch_size=batch_size, steps=STEPS, loss=loss)
    return DeterministicTask(**vars(task))


def _with_constant(inputs: np.ndarray) -> np.ndarray:
    return np.column_stack([inputs, np.ones(len(inputs))])


_linear, _mlp = partial(nn.Linear, bias=False), partial(models.mlp, bias=False)


def _digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = rows.digits()
    return _with_constant(images), labels


def _correlated(rng: np.random.Generator, features: int) -> np.ndarray:
    """`[ROWS, features]` of unit variance, whose principal axes fall off as 1 / rank."""
    inputs = rng.normal(size=(ROWS, features)) / np.arange(1, features + 1) @ rng.normal(size=(features, features))
    return inputs / inputs.std()


def least_squares() -> Task:
    """Linear regression on correlated features."""
    x = _correlated(rng := np.random.default_rng(1), 12)
    y = x @ rng.normal(size=(12, 4)) / 4 + 0.15 * rng.normal(size=(ROWS, 4))
    return _job(partial(_linear, 12, 4), models.regression_loss, 16, x, y)


def quadratic() -> Task:
    """A noisy quadratic, which has no matrix."""
    centres = 0.5 * np.random.default_rng(2).normal(size=(ROWS, 32))
    return _job(partial(models.Quadratic, 1 / torch.arange(1.0, 33)), models.own_loss, 4, centres)


def digits() -> Task:
    """A ReLU network that classifies handwritten digits."""
    return _job(partial(_mlp, (65, 24, 10), nn.ReLU), models.classification_loss, 32, *_digits())


def teacher() -> Task:
    """A tanh network that learns a random one's outputs."""
    x = (rng := np.random.default_rng(3)).normal(size=(ROWS, 6))
    y = np.tanh(x @ rng.normal(size=(6, 5)) / 2) @ rng.normal(size=(5, 3)) / 2 + 0.05 * rng.normal(size=(ROWS, 3))
    return _job(partial(_mlp, (6, 16, 3), nn.Tanh), models.regression_loss, 32, x, y)


def autoencoder() -> Task:
    """An autoencoder of correlated features."""
    x = _correlated(np.random.default_rng(4), 24)
    return _job(partial(_mlp, (24, 8, 24), nn.Tanh), models.regression_loss, 16, x)


def _bigram_model() -> nn.Module:
    return nn.Sequential(nn.Embedding(24, 8), _linear(8, 24))


def bigrams() -> Task:
    """A language model of one token of context, on a random Markov chain."""
    tokens = (rng := np.random.default_rng(5)).integers(24, size=ROWS)
    following = (6 * rng.normal(size=(24, 24))[tokens] + rng.gumbel(size=(ROWS, 24))).argmax(1)
    return _job(_bigram_model, models.classification_loss, 32, tokens, following)


def softmax() -> Task:
    """Softmax regression on the digits."""
    return _job(partial(_linear, 65, 10), models.classification_loss, 16, *_digits())


def unscaled() -> Task:
    """A ReLU network on features that were not standardised, which needs a lower rate."""
    x = (rng := np.random.default_rng(6)).normal(size=(ROWS, 8))
    labels = (x @ rng.normal(size=(8, 4)) + 0.2 * rng.gumbel(size=(ROWS, 4))).argmax(1)
    model = partial(_mlp, (9, 24, 4), nn.ReLU)
    return _job(model, models.classification_loss, 8, 10 * _with_constant(x + 0.5), labels)


class _Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(12, 4), nn.Embedding(12, 4)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def factorisation() -> Task:
    """Two embedding tables whose products complete a matrix of rank two."""
    pairs = (rng := np.random.default_rng(7)).integers(12, size=(ROWS, 2))
    matrix = rng.normal(size=(12, 2)) @ rng.normal(size=(2, 12))
    return _job(_Factors, models.regression_loss, 32, pairs, matrix[*pairs.T] + 0.3 * rng.normal(size=ROWS))


class _Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(6 * x)


def field() -> Task:
    """A sine network that fits a wave in the plane."""
    x = (rng := np.random.default_rng(8)).uniform(-1, 1, (ROWS, 2))
    y = np.sin(3 * x[:, :1]) * np.cos(2 * x[:, 1:]) + 0.05 * rng.normal(size=(ROWS, 1))
    return _job(partial(_mlp, (3, 24, 1), _Sine), models.regression_loss, 32, _with_constant(x), y)


def _poisson_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Half the deviance. The third tensor is its part that does not depend on the model."""
    log_rates = model(batch[0])
    return (log_rates.exp() - batch[1] * log_rates + batch[2]).mean()


def poisson() -> Task:
    """Poisson regression on counts."""
    x = (rng := np.random.default_rng(9)).normal(size=(ROWS, 6))
    counts = rng.poisson(np.exp(x @ rng.normal(size=(6, 3)) / 3 + 1.5)).astype(float)
    saturated = counts * np.log(counts.clip(1)) - counts
    return _job(partial(_linear, 7, 3), _poisson_loss, 16, _with_constant(x), counts, saturated)


def _gated_model() -> nn.Module:
    return nn.Sequential(_linear(4, 24), nn.GLU(), _linear(12, 2))


def gated() -> Task:
    """A gated network that learns products, under the absolute loss and with outliers."""
    x = (rng := np.random.default_rng(10)).normal(size=(ROWS, 4))
    return _job(_gated_model, models.absolute_loss, 32, x, x[:, :2] * x[:, 2:] + 0.03 * rng.standard_t(2, (ROWS, 2)))


def _matching_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Each example must pick its own second view among four."""
    scores = (model(batch[0])[:, None] * model(batch[1])).sum(2)
    return -F.log_softmax(scores, 1)[:, 0].mean()


def contrastive() -> Task:
    """A linear encoder that matches two noisy views of a cause, against three others."""
    causes = (rng := np.random.default_rng(11)).normal(size=(ROWS, 4, 6))
    mixing = rng.normal(size=(6, 16)) / 3
    views = [each @ mixing + 0.2 * rng.normal(size=(*each.shape[:-1], 16)) for each in (causes[:, 0], causes)]
    return _job(partial(_linear, 16, 8), _matching_loss, 16, *views)


def spirals() -> Task:
    """A network with layer norm that tells three spirals apart."""
    labels, radii = (rng := np.random.default_rng(12)).integers(3, size=ROWS), rng.uniform(0.2, 2, ROWS)
    angles = 2 * np.pi * labels / 3 + 1.2 * radii + 0.5 * rng.normal(size=ROWS)
    x = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    model = partial(_mlp, (3, 16, 3), nn.SiLU, partial(nn.LayerNorm, elementwise_affine=False))
    return _job(model, models.classification_loss, 32, _with_constant(x), labels)


# Each job's starting rates. Two are too low and one is too high, so that the neutral action has much to lose.
_STARTS: dict[str, dict[Callable[[], Task], tuple[float, ...]]] = {
    "train": {
        least_squares: (3e-5, 1e-3, 2),
        quadratic: (1e-4, 3e-3, 10),
        digits: (1e-5, 1e-3, 0.5),
        teacher: (1e-4, 1e-3, 1),
        autoencoder: (1e-5, 1e-3, 1),
        bigrams: (1e-4, 3e-3, 1),
        softmax: (1e-5, 3e-3, 3),
        unscaled: (1e-5, 3e-4, 0.3),
    },
    "test": {
        factorisation: (1e-4, 3e-3, 2),
        field: (1e-5, 3e-4, 0.5),
        poisson: (1e-5, 1e-3, 1),
        gated: (1e-4, 3e-3, 1),
        contrastive: (1e-5, 1e-3, 0.3),
        spirals: (3e-5, 1e-3, 10),
    },
}


def _starting_at(job: Callable[[], Task], lr: float) -> Callable[[], Task]:
    return wraps(job)(lambda: replace(job(), lr=lr))


def _tasks(job: Callable[[], Task], rates: Sequence[float]) -> dict[str, Callable[[], Task]]:
    return {f"{MINI}-{job.__name__.replace('_', '-')}-{lr:g}": _starting_at(job, lr) for lr in rates}


_JOBS = {job: _tasks(cache(job), rates) for starts in _STARTS.values() for job, rates in starts.items()}
MINI_TASKS = {name: task for tasks in _JOBS.values() for name, task in tasks.items()}
SPLITS = {split: tuple(name for job in starts for name in _JOBS[job]) for split, starts in _STARTS.items()}
# The names of the tasks that differ only in their starting rate.
BY_JOB = [tuple(tasks) for tasks in _JOBS.values()]

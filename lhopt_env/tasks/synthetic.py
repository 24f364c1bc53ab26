"""Data for the random families: generated problems, and patches of scikit-learn's two sample photographs.

No named task or benchmark uses any of it. Each function returns `ROWS` examples, and is cached by its `variant`.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

ROWS = 32768
VARIANTS = 4
CLASSES = 8
LETTERS = 24


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32 if array.dtype.kind == "f" else np.int64))


def _teacher(inputs: np.ndarray, outputs: int, rng: np.random.Generator) -> np.ndarray:
    """A random network whose units matter less and less, so that a student always has more to learn."""
    units = np.tanh(
        inputs @ rng.normal(size=(inputs.shape[1], 96)) * 1.5 / inputs.shape[1] ** 0.5 + rng.normal(size=96)
    )
    values = (units / np.arange(1, 97) ** 0.5) @ rng.normal(size=(96, outputs))
    return (values - values.mean(0)) / values.std(0)


@cache
def table(variant: int, features: int) -> tuple[Tensor, Tensor, Tensor]:
    """Correlated, off-centre features of a few hidden causes; `CLASSES` real targets; and a second, related set."""
    rng = np.random.default_rng([1, variant, features])
    causes = rng.normal(size=(ROWS, (6, 8, 12, 16)[variant]))
    strengths = np.arange(1, causes.shape[1] + 1) ** -rng.uniform(0.2, 1)
    inputs = (causes * strengths) @ rng.normal(size=(causes.shape[1], features))
    inputs = inputs / inputs.std() + 0.03 * rng.normal(size=inputs.shape)
    inputs = np.maximum(inputs + 0.5, 0) / 2 if variant % 2 else inputs
    targets = _teacher(causes, 2 * CLASSES, rng)
    return _tensor(inputs), _tensor(targets[:, :CLASSES]), _tensor(targets[:, CLASSES:])


@cache
def _photographs() -> np.ndarray:
    from sklearn.datasets import load_sample_images

    return np.stack(load_sample_images().images).astype(np.float32) / 255


@cache
def patches(variant: int) -> tuple[Tensor, Tensor]:
    """`[ROWS, 3, 8, 8]` patches, and which of `CLASSES` parts of the photographs each is from."""
    rng = np.random.default_rng([2, variant])
    shrink = 2 + variant
    photographs = _photographs()[:, ::shrink, ::shrink]
    windows = np.lib.stride_tricks.sliding_window_view(photographs, (8, 8), axis=(1, 2))
    which, top, left = (rng.integers(length, size=ROWS) for length in windows.shape[:3])
    images = windows[which, top, left] * rng.uniform(0.6, 1.2, size=(ROWS, 3, 1, 1))
    images += 0.03 * rng.normal(size=images.shape)
    labels = 4 * which + 2 * (2 * top // windows.shape[1]) + 2 * left // windows.shape[2]
    return _tensor(4 * (images - 0.4) if variant % 2 else images), _tensor(labels)


@cache
def text(variant: int) -> Tensor:
    """The letters of an invented language: words with Zipf's frequencies, built of syllables, that follow a grammar."""
    rng = np.random.default_rng([3, variant])

    def zipf(choices: int, size: int | tuple[int, ...]) -> np.ndarray:
        weights = 1 / np.arange(2, choices + 2)
        return rng.choice(choices, size, p=weights / weights.sum())

    syllables = [(1 + zipf(LETTERS - 1, int(rng.integers(1, 4)))).tolist() for _ in range(60)]
    count = (60, 150, 400, 1500)[variant]
    words = [[c for s in zipf(60, 1 + (rank > 8) + (rank > 80)) for c in syllables[s]] + [0] for rank in range(count)]
    followers = zipf(count, (count, 3)).tolist()
    letters: list[int] = []
    word = 0
    for free, choice in zip(zipf(count, 2 * ROWS).tolist(), rng.integers(5, size=2 * ROWS).tolist(), strict=True):
        word = followers[word][choice] if choice < 3 else free
        letters += words[word]
    return torch.tensor(letters)

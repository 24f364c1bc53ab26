"""Data for the random families: generated problems, scikit-learn's two sample photographs, and Python's own source.

No named task or benchmark uses any of it. Each function is cached by its `variant`.
"""

import inspect
from collections import Counter
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from lhopt_env.tasks.rows import tensor

ROWS = 32768
VARIANTS = 4
CLASSES = 8
LETTERS = 24
SIDE = 10
SYMBOLS = 48
_SOURCES = (
    ("argparse", "optparse", "configparser", "logging", "difflib", "doctest", "inspect"),
    ("_pydecimal", "statistics", "fractions", "random", "ipaddress", "calendar"),
    ("tarfile", "zipfile", "_pyio", "shutil", "mailbox", "pickle"),
    ("http.client", "http.cookiejar", "urllib.request", "imaplib", "smtplib", "ftplib", "subprocess"),
)


def _teacher(inputs: np.ndarray, outputs: int, rng: np.random.Generator) -> np.ndarray:
    """A random network whose units matter less and less, so that a student always has more to learn."""
    units = np.tanh(
        inputs @ rng.normal(size=(inputs.shape[1], 96)) * 1.5 / inputs.shape[1] ** 0.5 + rng.normal(size=96)
    )
    values = (units / np.arange(1, 97) ** 0.5) @ rng.normal(size=(96, outputs))
    return (values - values.mean(0)) / values.std(0)


@cache
def table(variant: int, features: int, rows: int = ROWS) -> tuple[Tensor, Tensor, Tensor]:
    """Correlated, off-centre features of a few hidden causes; `CLASSES` real targets; and a second, related set."""
    rng = np.random.default_rng([1, variant, features])
    causes = rng.normal(size=(rows, (6, 8, 12, 16)[variant]))
    strengths = np.arange(1, causes.shape[1] + 1) ** -rng.uniform(0.2, 1)
    inputs = (causes * strengths) @ rng.normal(size=(causes.shape[1], features))
    inputs = inputs / inputs.std() + 0.03 * rng.normal(size=inputs.shape)
    inputs = np.maximum(inputs + 0.5, 0) / 2 if variant % 2 else inputs
    targets = _teacher(causes, 2 * CLASSES, rng)
    return tensor(inputs), tensor(targets[:, :CLASSES]), tensor(targets[:, CLASSES:])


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
    return tensor(4 * (images - 0.4) if variant % 2 else images), tensor(labels)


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


@cache
def glyphs(variant: int) -> tuple[Tensor, Tensor]:
    """`[ROWS, 1, SIDE, SIDE]` shaky drawings of invented letters, and their classes. Later variants shake more."""
    rng = np.random.default_rng([4, variant])
    styles = 6
    # Letters share their strokes, so that some are hard to tell apart.
    strokes = rng.uniform(1, SIDE - 2, size=(24, 2, 2))[rng.integers(24, size=(CLASSES, styles, 3))]
    labels = rng.integers(CLASSES, size=ROWS)
    ends = strokes[labels, np.minimum(rng.geometric(0.4, ROWS), styles) - 1] + rng.normal(0, 0.5, (ROWS, 1, 1, 2))
    ends = tensor(ends + rng.normal(0, (0.3, 0.5, 0.7, 0.9)[variant], ends.shape))
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
    offsets, along = pixels - ends[:, :, :1], ends[:, :, 1:] - ends[:, :, :1]
    reach = ((offsets * along).sum(3, keepdim=True) / along.square().sum(3, keepdim=True)).clamp(0, 1)
    distances = (offsets - reach * along).square().sum(3).amin(1)
    images = (-distances / tensor(rng.uniform(0.4, 1.2, (ROWS, 1)))).exp() * tensor(rng.uniform(0.5, 1, (ROWS, 1)))
    return (images + tensor(rng.normal(0, 0.03, images.shape))).view(ROWS, 1, SIDE, SIDE), tensor(labels)


@cache
def _source(variant: int) -> str:
    return " ".join(" ".join(inspect.getsource(import_module(name)) for name in _SOURCES[variant]).lower().split())


@cache
def code(variant: int, length: int) -> Tensor:
    """`[rows, length + 1]` passages from modules of the standard library, which differ between Python's versions."""
    ids = {letter: index + 1 for index, (letter, _) in enumerate(Counter(_source(0)).most_common(SYMBOLS - 1))}
    rows = torch.tensor([ids.get(letter, 0) for letter in _source(variant)]).unfold(0, length + 1, length)
    return rows[np.random.default_rng([5, variant]).permutation(len(rows))]

"""The suites' data sets as tensors. The training families use none of them.

- Fashion-MNIST: Xiao, Rasul and Vollgraf, Zalando Research, 2017.
- WordNet 3.0: Princeton University, 2006.
- FOLDOC, the Free On-line Dictionary of Computing: Denis Howe, editor.
- The fortune cookie files of fortune-mod.
"""

import re
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.tasks.suites.sources import Source

FASHION_SHA256 = {
    "train-images-idx3": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
FORTUNE_FILES = (
    *("art", "computers", "cookie", "definitions", "education", "food", "humorists", "kids", "law", "miscellaneous"),
    *("people", "platitudes", "politics", "science", "songs-poems", "sports", "wisdom", "work"),
)
ALPHABET = b" abcdefghijklmnopqrstuvwxyz0123456789.,;:!?'\"()-{}<>/"
CHARACTERS = len(ALPHABET) + 1
GLOSS_CLASSES = 45


def _fashion_file(stem: str, header: int) -> Tensor:
    name = f"{stem}-ubyte.gz"
    source = Source(
        f"/usr/share/datasets/fashion-mnist/{name}",
        "dataset-fashion-mnist",
        f"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{name}",
        FASHION_SHA256[stem],
    )
    return torch.from_numpy(np.frombuffer(source.read(), np.uint8, offset=header).copy())


@cache
def fashion(part: str) -> tuple[Tensor, Tensor]:
    """Images at half their side, `[examples, 1, 14, 14]` from 0 to 1, and labels. `part` is "train" or "t10k"."""
    images = _fashion_file(f"{part}-images-idx3", 16).view(-1, 1, 28, 28)
    return F.avg_pool2d(images.float(), 2) / 255, _fashion_file(f"{part}-labels-idx1", 8).long()


@cache
def glosses() -> tuple[list[str], Tensor]:
    """WordNet's definitions in a fixed random order, and the lexicographer's file of each (animal, motion, ...)."""
    entries = [
        line
        for part in ("noun", "verb")
        for line in Source(f"/usr/share/wordnet/data.{part}", "wordnet-base").read().decode("latin-1").splitlines()
        if not line.startswith(" ")
    ]
    entries = [entries[index] for index in fixed_order(len(entries)).tolist()]
    return [entry.partition("| ")[2].strip() for entry in entries], torch.tensor([int(e[9:11]) for e in entries])


def fortunes() -> bytes:
    files = (Source(f"/usr/share/games/fortunes/{name}", "fortunes").read() for name in FORTUNE_FILES)
    return b" ".join(files).replace(b"\n%\n", b" ")


def foldoc() -> bytes:
    return Source("/usr/share/dictd/foldoc.dict.dz", "dict-foldoc").read()


def wordnet() -> bytes:
    return ". ".join(glosses()[0]).encode("latin-1")


def fixed_order(size: int) -> Tensor:
    # NumPy promises never to change the streams of RandomState, and stored results depend on this one.
    return torch.from_numpy(np.random.RandomState(0).permutation(size))


def encode(text: bytes) -> Tensor:
    """One id per character, lower-cased. All that the alphabet lacks share the last id."""
    ids = np.full(256, len(ALPHABET))
    ids[list(ALPHABET)] = np.arange(len(ALPHABET))
    return torch.from_numpy(ids[np.frombuffer(text.lower(), np.uint8)])


def passages(tokens: Tensor, length: int) -> Tensor:
    """`[examples, length + 1]` rows that share no token, in a fixed random order."""
    rows = tokens[: len(tokens) // (length + 1) * (length + 1)].view(-1, length + 1)
    return rows[fixed_order(len(rows))]


def characters(text: bytes, length: int) -> Tensor:
    return passages(encode(re.sub(rb"\s+", b" ", text)), length)

"""Models whose loss judges a whole list of outputs at once."""

import re

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task

TAGS, FEATURES = 4, 16


class ChainCRF(nn.Module):
    """Lafferty et al. (2001). The loss is minus the log likelihood of the tags, per place."""

    def __init__(self) -> None:
        super().__init__()
        self.transitions = nn.Parameter(torch.empty(TAGS, TAGS).uniform_(-0.1, 0.1))
        self.first, self.last = (nn.Parameter(torch.empty(TAGS).uniform_(-0.1, 0.1)) for _ in range(2))

    def forward(self, emissions: Tensor, tags: Tensor) -> Tensor:
        """`emissions` is `[examples, length, tags]`, and `tags` is `[examples, length]`."""
        opening, *later = emissions.unbind(1)
        paths = self.first + opening
        for emission in later:
            paths = (paths[:, :, None] + self.transitions).logsumexp(1) + emission
        true = emissions.gather(2, tags[:, :, None]).sum() + self.transitions[tags[:, :-1], tags[:, 1:]].sum()
        ends = (self.first[tags[:, 0]] + self.last[tags[:, -1]]).sum()
        return ((paths + self.last).logsumexp(1).sum() - true - ends) / tags.numel()


class Tagger(nn.Module):
    """The bidirectional LSTM under a CRF of Huang et al. (2015)."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.CHARACTERS, width)
        self.recurrent = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.head, self.crf = nn.Linear(2 * width, TAGS), ChainCRF()

    def forward(self, letters: Tensor, tags: Tensor) -> Tensor:
        return self.crf(self.head(self.recurrent(self.embedding(letters))[0]), tags)


def crf() -> Task:
    """Word segmentation of text with no spaces. A letter begins a word, ends one, does both or does neither."""
    size, length = 24_000, 10
    words = re.findall(rb"[A-Za-z]+", data.fortunes()[: 2 * size * length])
    letters = data.encode(b"".join(words))
    ends = np.zeros(len(letters), int)
    ends[np.cumsum([len(word) for word in words]) - 1] = 1
    order = data.fixed_order(size).numpy()
    columns = (part[: size * length].reshape(size, length)[order] for part in (letters, np.roll(ends, 1) + 2 * ends))
    return on_rows(Tagger, *columns, held=2048, batch_size=32, steps=140)


def lambda_loss(scores: Tensor, grades: Tensor) -> Tensor:
    """Burges et al. (2006): each pair's logistic loss, weighted by how much a swap would change the query's NDCG.

    Both arguments are `[queries, documents]`.
    """
    gains, discounts = 2**grades - 1, 1 / torch.arange(2, scores.shape[1] + 2, device=scores.device).log2()
    ideal = (gains.sort(descending=True).values * discounts).sum(1, keepdim=True)
    shares, earned = gains / ideal.clamp(min=1), discounts[scores.argsort(descending=True, stable=True).argsort()]
    swaps = (shares[:, :, None] - shares[:, None]).relu() * (earned[:, :, None] - earned[:, None]).abs()
    return (swaps * F.softplus(scores[:, None] - scores[:, :, None])).sum() / len(scores)


class LambdaRank(nn.Module):
    """Scores each document on its own. A bias of the output would cancel in the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = models.mlp([FEATURES, 64, 32], norm=nn.LayerNorm), nn.Linear(32, 1, bias=False)

    def forward(self, features: Tensor, grades: Tensor) -> Tensor:
        return lambda_loss(self.head(self.layers(features).relu())[:, :, 0], grades)


def ranking() -> Task:
    """Five grades, of which the high ones are rare. Four features are the query's, and decide which others matter."""
    rng, size, documents = generator(21), 14_000, 12
    query, matches = rng.randn(size, 1, 4), rng.exponential(size=(size, documents, FEATURES - 4))
    signals = np.log1p(3 * matches) - 1.15
    importance = rng.uniform(0, 1, FEATURES - 4) + np.tanh(query @ rng.randn(4, FEATURES - 4))
    relevance = (importance * signals).sum(2) + 2 * signals[:, :, :2].min(2) + 0.7 * rng.randn(size, documents)
    grades = np.digitize(relevance, np.quantile(relevance, [0.5, 0.8, 0.93, 0.98]))
    features = recorded(np.concatenate([query.repeat(documents, 1), signals], axis=2))
    return on_rows(LambdaRank, features, 1.0 * grades, held=2048, batch_size=24, steps=320)

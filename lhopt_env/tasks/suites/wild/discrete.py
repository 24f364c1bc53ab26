"""Graphs, recommenders and bags of words."""

import zlib
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows, tensor
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator
from lhopt_env.tasks.task import Task

USERS, ITEMS = 300, 200
BUCKETS = 2048


class GCN(nn.Module):
    """Kipf and Welling (2017). Every step passes the whole graph, and takes the logits of some nodes."""

    def __init__(self, features: Tensor, adjacency: Tensor, classes: int) -> None:
        super().__init__()
        self.features, self.adjacency = nn.Buffer(features.clone()), nn.Buffer(adjacency.clone())
        self.first, self.second = nn.Linear(features.shape[1], 16, bias=False), nn.Linear(16, classes, bias=False)
        for weight in self.parameters():
            nn.init.xavier_uniform_(weight)

    def forward(self, nodes: Tensor) -> Tensor:
        hidden = F.dropout((self.adjacency @ self.first(self.features)).relu(), 0.5, self.training)
        return self.adjacency[nodes] @ self.second(hidden)


def graph() -> Task:
    """Communities whose members link mostly to each other, and use some words more than others do."""
    rng, nodes, classes, words, labelled = generator(3), 400, 5, 120, 40
    labels = np.arange(nodes) % classes
    upper = np.triu(rng.rand(nodes, nodes) < np.where(labels[:, None] == labels, 0.04, 0.004), 1)
    links = upper + upper.T + np.eye(nodes)
    counts = rng.rand(nodes, words) < np.where(np.arange(words) % classes == labels[:, None], 0.15, 0.06)
    features = counts / counts.sum(1, keepdims=True).clip(1)
    model = partial(GCN, tensor(features), tensor(links / np.sqrt(np.outer(links.sum(0), links.sum(0)))), classes)
    loss = models.classification_loss
    return on_rows(model, np.arange(nodes), labels, held=nodes - labelled, batch_size=labelled, steps=200, loss=loss)


class Factorisation(nn.Module):
    """Koren et al. (2009): small random factors, and biases from zero."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 12), nn.Embedding(ITEMS, 12)
        self.user_bias, self.item_bias = nn.Embedding(USERS, 1), nn.Embedding(ITEMS, 1)
        for table, deviation in ((self.users, 0.1), (self.items, 0.1), (self.user_bias, 0), (self.item_bias, 0)):
            nn.init.normal_(table.weight, std=deviation)

    def forward(self, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
        biases = 3.5 + (self.user_bias(users) + self.item_bias(items))[:, 0]
        return F.mse_loss(biases + (self.users(users) * self.items(items)).sum(1), ratings)


def factorisation() -> Task:
    rng = generator(4)
    affinity = (rng.randn(USERS, 10) * np.geomspace(0.5, 0.1, 10)) @ rng.randn(10, ITEMS)
    ratings = 3.5 + affinity + 0.3 * (rng.randn(USERS, 1) + rng.randn(ITEMS) + rng.randn(USERS, ITEMS))
    rated = rng.permutation(np.flatnonzero(rng.rand(USERS, ITEMS) < np.geomspace(1, 0.25, ITEMS)))
    return on_rows(Factorisation, *np.divmod(rated, ITEMS), ratings.flat[rated], held=3072, batch_size=128, steps=320)


class TwoTowers(nn.Module):
    """Retrieves the next item from a user's last ones, against the other items of the batch (Yi et al. 2019)."""

    def __init__(self) -> None:
        super().__init__()
        self.history, self.user, self.items = nn.Embedding(ITEMS, 24), models.mlp([24, 48, 16]), nn.Embedding(ITEMS, 16)
        for table in (self.history, self.items):
            nn.init.uniform_(table.weight, -0.05, 0.05)

    def forward(self, clicks: Tensor) -> Tensor:
        users, items = self.user(self.history(clicks[:, 1:]).mean(1)), self.items(clicks[:, 0])
        logits = F.normalize(users) @ F.normalize(items).T / 0.1
        return F.cross_entropy(logits, torch.arange(len(clicks), device=clicks.device))


def two_towers() -> Task:
    rng, tastes = generator(5), 2000
    appeal = np.exp(rng.randn(tastes, 8) @ rng.randn(8, ITEMS) * 0.8) / np.arange(10, ITEMS + 10)
    clicks = np.concatenate([rng.choice(ITEMS, (25, 7), p=row / row.sum()) for row in appeal])
    return on_rows(TwoTowers, rng.permutation(clicks), held=2048, batch_size=64, steps=240, held_batch_size=64)


class FastText(nn.Module):
    """Joulin et al. (2017): the mean of hashed words' vectors, and a classifier that starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.EmbeddingBag(BUCKETS, 16, padding_idx=0), nn.Linear(16, data.GLOSS_CLASSES, False)
        nn.init.uniform_(self.words.weight, -1 / 16, 1 / 16)
        nn.init.zeros_(self.head.weight)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.words(words))


def fasttext() -> Task:
    (definitions, labels), size, length = data.glosses(), 60_000, 8
    words = np.zeros((size, length), dtype=np.int64)
    for row, text in zip(words, definitions, strict=False):
        hashed = [1 + zlib.crc32(word) % (BUCKETS - 1) for word in text.encode().split()[:length]]
        row[: len(hashed)] = hashed
    return on_rows(FastText, words, labels[:size], held=2048, batch_size=32, steps=320, loss=models.classification_loss)

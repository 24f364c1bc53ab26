"""The small models and the losses that the built-in tasks share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layer = Callable[..., nn.Module]


def classification_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def regression_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Mean squared error against the batch's last tensor, which for an autoencoder is also its first."""
    return F.mse_loss(model(batch[0]), batch[-1])


def absolute_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return (model(batch[0]) - batch[1]).abs().mean()


def next_token_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """`batch[0]` is `[examples, length + 1]` token ids."""
    tokens = batch[0]
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def mlp(widths: Sequence[int], activation: Layer = nn.ReLU, norm: Layer | None = None, bias: bool = True) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out, bias), *([norm(fan_out)] if norm else []), activation()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias))


def convnet(channels: Sequence[int], side: int, outputs: int, batch_norm: bool = False) -> nn.Module:
    """3x3 convolutions that each halve the side of the image, then a linear head."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(channels):
        layers.append(nn.Conv2d(fan_in, fan_out, 3, stride=2, padding=1, bias=not batch_norm))
        layers += [nn.BatchNorm2d(fan_out), nn.ReLU()] if batch_norm else [nn.ReLU()]
        side = (side + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * side**2, outputs))


class _Skip(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_convnet(width: int, outputs: int) -> nn.Module:
    """A stem that halves the side, a residual branch, a widening layer, and a head on the mean over positions."""

    def layer(fan_in: int, fan_out: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(fan_in, fan_out, 3, stride, padding=1, bias=False), nn.BatchNorm2d(fan_out), nn.ReLU()]

    body = [*layer(1, width, 2), _Skip(*layer(width, width, 1)), *layer(width, 2 * width, 2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, outputs))


class RecurrentLM(nn.Module):
    """`[examples, length]` token ids to `[examples, length, vocabulary]` logits."""

    def __init__(self, vocabulary: int, embedding: int, width: int, cell: type[nn.GRU | nn.LSTM] = nn.GRU) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding)
        self.recurrent = cell(embedding, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.recurrent(self.embedding(tokens))[0])


class Block(nn.Module):
    """Self-attention and a feed-forward layer on `[examples, length, width]`."""

    def __init__(self, width: int, heads: int, expansion: int = 4, pre_norm: bool = True, causal: bool = True) -> None:
        super().__init__()
        self.heads, self.pre_norm, self.causal = heads, pre_norm, causal
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = mlp([width, expansion * width, width])

    def attend(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            x = x + self.attend(self.attention_norm(x))
            return x + self.feed(self.feed_norm(x))
        x = self.attention_norm(x + self.attend(x))
        return self.feed_norm(x + self.feed(x))


class TransformerLM(nn.Module):
    """`[examples, length]` token ids to `[examples, length, vocabulary]` logits."""

    def __init__(
        self,
        vocabulary: int,
        length: int,
        width: int,
        depth: int,
        heads: int = 2,
        expansion: int = 4,
        pre_norm: bool = True,
        tied: bool = False,
    ) -> None:
        super().__init__()
        self.embedding, self.position = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, expansion, pre_norm) for _ in range(depth)))
        self.norm = nn.LayerNorm(width) if pre_norm else nn.Identity()
        self.head = nn.Linear(width, vocabulary, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight
            # Unit-variance rows would start the logits far too large.
            nn.init.normal_(self.embedding.weight, std=0.02)
            nn.init.normal_(self.position.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


class FrozenLinear(nn.Module):
    """Its weights are buffers, so that rescaling a model's start leaves them alone."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(torch.zeros(fan_out, fan_in)), nn.Buffer(torch.zeros(fan_out))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Quadratic(nn.Module):
    """Weights that start at one, for the loss `sum(curvature * (weights - example)^2) / 2`."""

    def __init__(self, curvature: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones_like(curvature))
        self.curvature = nn.Buffer(curvature.clone())

    def forward(self, examples: Tensor) -> Tensor:
        return (self.curvature * (self.weights - examples).square()).sum(-1).mean() / 2


def own_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """For a model that returns its loss."""
    return model(*batch)

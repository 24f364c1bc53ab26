"""The models that only the suites use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.models import TransformerLM, mlp, next_token_loss


class RandomShift(nn.Module):
    """In training, moves each of `[examples, 1, side, side]` by up to a pixel, so that long runs still gain."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        examples, _, side, _ = images.shape
        span = torch.arange(side, device=images.device)
        window = (span[:, None] * (side + 2) + span).flatten()
        down, right = torch.randint(3, (2, examples, 1), device=images.device)
        return F.pad(images, (1, 1, 1, 1)).flatten(1).gather(1, window + down * (side + 2) + right).view_as(images)


def _conv(fan_in: int, fan_out: int, stride: int = 1, kernel: int = 3) -> nn.Module:
    return nn.Conv2d(fan_in, fan_out, kernel, stride, kernel // 2, bias=False)


class ResidualBlock(nn.Module):
    """Two convolutions with batch norm: after each as in a ResNet, or before each as in a WideResNet."""

    def __init__(self, fan_in: int, fan_out: int, stride: int, pre_activation: bool) -> None:
        super().__init__()
        first, second = _conv(fan_in, fan_out, stride), _conv(fan_out, fan_out)
        if pre_activation:
            layers = [nn.BatchNorm2d(fan_in), nn.ReLU(), first, nn.BatchNorm2d(fan_out), nn.ReLU(), second]
        else:
            layers = [first, nn.BatchNorm2d(fan_out), nn.ReLU(), second, nn.BatchNorm2d(fan_out)]
        self.branch = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if (fan_in, stride) == (fan_out, 1) else _conv(fan_in, fan_out, stride, 1)
        self.after = nn.Identity() if pre_activation else nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.shortcut(x) + self.branch(x))


def resnet(channels: Sequence[int], strides: Sequence[int], classes: int, pre_activation: bool) -> nn.Module:
    """A stem that halves the side, one block per stride, and a head on the mean over positions."""
    blocks = [
        ResidualBlock(fan_in, fan_out, stride, pre_activation)
        for (fan_in, fan_out), stride in zip(pairwise(channels), strides, strict=True)
    ]
    norm = [nn.BatchNorm2d(channels[-1 if pre_activation else 0]), nn.ReLU()]
    body = [*blocks, *norm] if pre_activation else [*norm, *blocks]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], classes)]
    return nn.Sequential(_conv(1, channels[0], 2), *body, *head)


class Experts(nn.Module):
    """Sends each token to one expert (Fedus et al. 2021). An expert that is sent no token gets no gradient."""

    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(mlp([width, hidden, width]) for _ in range(experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the balancing loss, which is 1 when the experts are used evenly."""
        tokens = x.flatten(0, 1)
        chances = self.router(tokens).softmax(-1)
        gate, choice = chances.max(-1)
        counts = choice.bincount(minlength=len(self.experts))
        order = choice.argsort(stable=True)
        groups = tokens[order].split(counts.tolist())
        routed = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True) if len(group)])
        mixed = gate[:, None] * routed[order.argsort()]
        return mixed.view_as(x), len(self.experts) * (counts / len(tokens) * chances.mean(0)).sum()


class ExpertLM(nn.Module):
    """A transformer block, then a layer of experts. Returns its loss, in training with the balancing loss added."""

    def __init__(self, vocabulary: int, length: int, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.dense = TransformerLM(vocabulary, length, width, depth=1, expansion=1)
        self.norm, self.experts = nn.LayerNorm(width), Experts(width, hidden, experts)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dense.blocks(self.dense.embedding(tokens[:, :-1]) + self.dense.position.weight)
        mixed, imbalance = self.experts(self.norm(x))
        loss = F.cross_entropy(self.dense.head(self.dense.norm(x + mixed)).flatten(0, 1), tokens[:, 1:].flatten())
        return loss + 0.01 * imbalance if self.training else loss


class CausalConvolutions(nn.Module):
    """`[examples, length]` token ids to `[examples, length, width]` features, by dilated residual convolutions."""

    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.ZeroPad1d((2 * 2**level, 0)), nn.Conv1d(width, width, 3, dilation=2**level), nn.GELU())
            for level in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).transpose(1, 2)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x.transpose(1, 2))


class SharedTrunk(nn.Module):
    """One head per task. Returns the loss of one task: its label's if it has labels, else its next tokens'."""

    def __init__(self, trunk: nn.Module, width: int, outputs: dict[str, int]) -> None:
        super().__init__()
        self.trunk = trunk
        self.heads = nn.ModuleDict({name: nn.Linear(width, size) for name, size in outputs.items()})

    def forward(self, task: str, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return next_token_loss(nn.Sequential(self.trunk, self.heads[task]), [tokens])
        return F.cross_entropy(self.heads[task](self.trunk(tokens).amax(1)), labels)


@dataclass(frozen=True, eq=False)
class Alternating:
    """A batch of each task in turn, led by the task's name, until the shortest is spent."""

    tasks: dict[str, Examples]

    def __iter__(self) -> Iterator[list[Any]]:
        for batches in zip(*self.tasks.values(), strict=False):
            for name, batch in zip(self.tasks, batches, strict=True):
                yield [name, *batch]

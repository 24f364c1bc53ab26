"""Families of networks with odd parts: gates, zero factors, temperatures, products and extreme shapes."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.examples import held_out
from lhopt_env.tasks.families import synthetic
from lhopt_env.tasks.families.drawing import VALIDATION, Blueprint, in_batches, pretrained_mlp
from lhopt_env.tasks.families.samples import (
    integers,
    log_uniform,
    noise,
    noisy_labels,
    noisy_values,
    normal,
    pick,
    table,
    uniform,
    variant,
)
from lhopt_env.tasks.families.synthetic import CLASSES, ROWS
from lhopt_env.tasks.models import FrozenLinear, classification_loss, mlp, own_loss, regression_loss
from lhopt_env.tasks.task import Task

_NODES = 6
_NOISE = (0.02, 0.5)


class _Branch(nn.Module):
    """A residual block that starts as the identity, or nearly, in one of three ways."""

    def __init__(self, width: int, style: str) -> None:
        super().__init__()
        norms = {"layer-scale": nn.LayerNorm(width, elementwise_affine=False), "zero": nn.RMSNorm(width, 1e-6)}
        self.norm = norms.get(style, nn.Identity())
        self.up, self.down = nn.Linear(width, 24, bias=False), nn.Linear(24, width, bias=False)
        if style == "zero":
            self.gate: Tensor = nn.Buffer(torch.ones(()))
            nn.init.zeros_(self.down.weight)
        else:
            self.gate = nn.Parameter(torch.zeros(()) if style == "rezero" else torch.full((width,), 1e-4))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * self.down(F.silu(self.up(self.norm(x))))


def _branches(style: str) -> nn.Module:
    return nn.Sequential(nn.Linear(16, 16), _Branch(16, style), _Branch(16, style), nn.Linear(16, CLASSES))


def branches(rng: np.random.Generator) -> Task:
    """Residual MLPs whose branches start switched off, by LayerScale, ReZero or a last layer of zeros."""
    model = Blueprint(_branches, (pick(rng, ("layer-scale", "rezero", "zero")),))
    return in_batches(model, regression_loss, noisy_values(rng, 16, *_NOISE), 32)


_BASE = (32, 32, 32, CLASSES)


class _Adapted(FrozenLinear):
    def __init__(self, fan_in: int, fan_out: int, rank: int) -> None:
        super().__init__(fan_in, fan_out)
        self.down, self.up = nn.Linear(fan_in, rank, bias=False), nn.Linear(rank, fan_out, bias=False)
        self.strength = nn.Buffer(torch.ones(()))
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.strength * self.up(self.down(x))


def _adapted(rank: int) -> nn.Module:
    first, second, last = (_Adapted(*sizes, rank) for sizes in pairwise(_BASE))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


def adapters(rng: np.random.Generator) -> Task:
    """Low-rank adapters, with one factor at zero, fit a frozen pretrained MLP to a related problem."""
    which, angle, strength = variant(rng), rng.uniform(0.3, 1.2), torch.tensor(log_uniform(rng, 0.5, 8))
    inputs, known, new = synthetic.table(which, _BASE[0])
    targets = math.cos(angle) * known + math.sin(angle) * new + noise(rng, new, 0.03, 0.4)
    base = pretrained_mlp(Blueprint(mlp, (_BASE,)), which, 400)
    weights = base | {f"{layer}.strength": strength for layer in (0, 2, 4)}
    model = Blueprint(_adapted, (pick(rng, (2, 6)),), weights=weights)
    return in_batches(model, regression_loss, (inputs, targets), 16)


class _TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = mlp((16, 24, 8)), mlp((CLASSES, 24, 8))
        self.log_sharpness = nn.Parameter(torch.tensor(-math.log(0.07)))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        cosines = F.normalize(self.left(left)) @ F.normalize(self.right(right)).T
        logits, matches = cosines * self.log_sharpness.clamp(max=math.log(100)).exp(), torch.arange(len(left))
        return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2


def contrastive(rng: np.random.Generator) -> Task:
    """Two encoders with normalised outputs and a learned temperature match two views of each example."""
    data = noisy_values(rng, 16, 0.15, 0.8)
    task = in_batches(Blueprint(_TwoTowers), own_loss, data, 32)
    # The cost of a batch grows with its square.
    return replace(task, validation=held_out(*(tensor[:512] for tensor in data), batch_size=128))


class _Pooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder, self.keys = nn.Linear(8, width), nn.Linear(width, width, bias=False)
        self.query, self.head = nn.Parameter(torch.randn(width) * 0.02), mlp((width, width, CLASSES))

    def forward(self, members: Tensor) -> Tensor:
        encoded = self.encoder(members).relu()
        attention = (self.keys(encoded).tanh() * self.query).sum(2, keepdim=True).softmax(1)
        return self.head((attention * encoded).sum(1))


def sets(rng: np.random.Generator) -> Task:
    """Attention with a learned query pools a set, whose value comes mostly from one of its members."""
    (inputs, targets, others), members = table(rng, 8), integers(rng, ROWS, ROWS, 5)
    shares = (others[:, int(rng.integers(CLASSES))][members.T] * log_uniform(rng, 1, 8)).softmax(0).T
    values = F.embedding_bag(members, targets, mode="sum", per_sample_weights=shares.contiguous())
    data = (F.embedding(members, inputs), values + noise(rng, values, 0.02, 0.3))
    return in_batches(Blueprint(_Pooling, (16,)), regression_loss, data, 16)


class _Gate(nn.Module):
    def __init__(self, fan_in: int, fan_out: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(fan_in, fan_out), nn.Linear(fan_in, fan_out, bias=False)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.gate(x)) * self.value(x)


def _gated(activation: type[nn.Module]) -> nn.Module:
    return nn.Sequential(_Gate(16, 24, activation), _Gate(24, 16, activation), nn.Linear(16, CLASSES))


def gated(rng: np.random.Generator) -> Task:
    """Classifiers of SwiGLU or bilinear layers, with no norm, whose outputs grow as a power of their inputs."""
    inputs, labels = noisy_labels(rng, 16, *_NOISE)
    model = Blueprint(_gated, (pick(rng, (nn.SiLU, nn.Identity)),))
    return in_batches(model, classification_loss, (inputs * log_uniform(rng, 0.4, 2.5), labels), 32)


class _Hypernetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.first, self.second = nn.Linear(3, 16), nn.Linear(16, 4 * 8), nn.Linear(16, 8 * 2)

    def forward(self, context: Tensor, x: Tensor, y: Tensor) -> Tensor:
        summary = self.trunk(context).relu()
        hidden = (self.first(summary).unflatten(1, (8, 4)) * x[:, None]).sum(2).tanh()
        return F.mse_loss((self.second(summary).unflatten(1, (2, 8)) * hidden[:, None]).sum(2), y)


def hypernetwork(rng: np.random.Generator) -> Task:
    """A network writes, from a context, the weights of the small network that makes the prediction."""
    context, x = normal(rng, ROWS, 3), normal(rng, ROWS, 4)
    gains = 1 + (context @ normal(rng, 3, 12) * log_uniform(rng, 0.3, 1)).sin()
    y = (gains * (x @ normal(rng, 4, 12) * log_uniform(rng, 0.3, 1)).tanh()) @ normal(rng, 12, 2) / 3
    data = (context, x, y + noise(rng, y, 0.02, 0.3))
    return in_batches(Blueprint(_Hypernetwork), own_loss, data, 32)


def _plain(depth: int, activation: type[nn.Module]) -> nn.Module:
    model = mlp((16, *[12] * (depth - 1), CLASSES), activation, bias=False)
    for weight in model.parameters():
        nn.init.kaiming_normal_(weight, nonlinearity="relu" if activation is nn.ReLU else "linear")
    return model


def deep(rng: np.random.Generator) -> Task:
    """Classifiers of eight or ten narrow layers, with no bias, norm or skip."""
    model = Blueprint(_plain, pick(rng, ((8, nn.ReLU), (10, nn.Tanh))))
    return in_batches(model, classification_loss, noisy_labels(rng, 16, *_NOISE), 32)


def wide(rng: np.random.Generator) -> Task:
    """Regression with one wide hidden layer and large batches, whose gradients have little noise."""
    widths, batch_size = pick(rng, (((16, 96, CLASSES), 128), ((16, 64, CLASSES), 256)))
    return in_batches(Blueprint(mlp, (widths,)), regression_loss, noisy_values(rng, widths[0], *_NOISE), batch_size)


@cache
def _graphs(which: int) -> tuple[Tensor, Tensor, Tensor]:
    """`[graphs, nodes, ...]` features, adjacency matrices, and values that depend on nodes two edges away."""
    rng, count = np.random.default_rng([12, which]), ROWS // 2
    edges = (uniform(rng, count, _NODES, _NODES) < (0.25, 0.35, 0.5, 0.6)[which]).triu(1)
    adjacency, features = (edges | edges.mT).float(), normal(rng, count, _NODES, 4)
    hidden = features
    for _ in range(2):
        both = torch.cat([hidden, adjacency @ hidden / 2], 2)
        hidden = (both @ normal(rng, both.shape[2], 12) / both.shape[2] ** 0.5 + normal(rng, 12) / 2).tanh()
    values = hidden @ normal(rng, 12, 2)
    return features, adjacency, values / values.std()


class _MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(nn.Linear(2 * fan_in, width) for fan_in in (4, width))
        self.head = nn.Linear(width, 2)

    def forward(self, nodes: Tensor, adjacency: Tensor, values: Tensor) -> Tensor:
        for layer in self.rounds:
            nodes = layer(torch.cat([nodes, adjacency @ nodes], 2)).relu()
        return F.mse_loss(self.head(nodes), values)


def graphs(rng: np.random.Generator) -> Task:
    """Two rounds of message passing on small random graphs, with anything from sums to means of the neighbours."""
    features, adjacency, values = _graphs(variant(rng))
    adjacency = adjacency / adjacency.sum(2, keepdim=True).clamp(min=1) ** rng.uniform(0, 1)
    data = (features, adjacency, values + noise(rng, values, 0.02, 0.4))
    return in_batches(Blueprint(_MessagePassing, (16,)), own_loss, data, 8, VALIDATION // 4)


class _Variational(nn.Module):
    def __init__(self, latent: int) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp((32, 24, 2 * latent)), mlp((latent, 24, 32))
        self.beta = nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor, draws: Tensor) -> Tensor:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        log_variance = log_variance.clamp(-20, 10)
        misfit = (self.decoder(mean + draws * (log_variance / 2).exp()) - x).square().sum(1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1)
        return (misfit + self.beta * divergence).mean() / 2


def variational(rng: np.random.Generator) -> Task:
    """Variational autoencoders, with any weight on the divergence. The loss is a sum over features."""
    data = (table(rng, 32)[0] * log_uniform(rng, 1, 4), normal(rng, ROWS, 6))
    model = Blueprint(_Variational, (6,), weights={"beta": torch.tensor(log_uniform(rng, 0.03, 1))})
    return in_batches(model, own_loss, data, 32)


def denoiser(rng: np.random.Generator) -> Task:
    """A diffusion model predicts the noise that was added, at any level, to points on a closed curve."""
    angles, levels, added = 2 * math.pi * uniform(rng, ROWS, 1), uniform(rng, ROWS, 1), normal(rng, ROWS, 6)
    harmonics = torch.arange(1, 5)
    points = (angles * harmonics + 6 * normal(rng, 4)).sin() * harmonics ** -rng.uniform(0, 1.5) @ normal(rng, 4, 6)
    phases = levels ** log_uniform(rng, 0.7, 2) * math.pi / 2
    inputs = torch.cat([phases.cos() * points + phases.sin() * added, (levels * 2**harmonics).cos()], 1)
    return in_batches(Blueprint(mlp, ((10, 32, 32, 6), nn.SiLU)), regression_loss, (inputs, added), 64)


KINDS = (branches, adapters, contrastive, sets, gated, hypernetwork, deep, wide, graphs, variational, denoiser)

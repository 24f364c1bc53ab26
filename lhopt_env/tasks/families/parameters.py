"""Families whose parameters are no layer's weights: tables, images, coordinates and physical constants."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.families.drawing import Blueprint, in_batches, in_one_batch
from lhopt_env.tasks.families.samples import integers, log_uniform, noise, normal, pick, uniform, zipf
from lhopt_env.tasks.families.synthetic import ROWS
from lhopt_env.tasks.models import FrozenLinear, mlp, own_loss
from lhopt_env.tasks.task import Task

_RESOLUTIONS = (4, 11, 30)
_SIDE = 20
# Few enough rows for Shampoo to be cheap, and so many that a table is left to Adam.
_TABLE_ROWS = (56, 400)


def _picture(rng: np.random.Generator, channels: int, side: int) -> Tensor:
    """`[channels, side, side]` between 0 and 1, with a power-law spectrum and edges of any sharpness."""
    frequencies = torch.fft.fftfreq(side, 1 / side)
    amplitudes = (1 + frequencies[:, None] ** 2 + frequencies**2) ** -rng.uniform(0.8, 1.4)
    field = torch.fft.ifft2(torch.fft.fft2(normal(rng, channels, side, side)) * amplitudes).real
    return ((field - field.mean()) / field.std() * log_uniform(rng, 1, 6)).sigmoid()


def _total_variation(image: Tensor) -> Tensor:
    return (image[1:] - image[:-1]).abs().mean() + (image[:, 1:] - image[:, :-1]).abs().mean()


@cache
def _cells() -> tuple[Tensor, Tensor, Tensor]:
    """Points of the unit square; and `[ROWS, levels, 4]` ids and bilinear shares of the corners around each."""
    points = uniform(np.random.default_rng(10), ROWS, 2)
    resolutions, corners = torch.tensor(_RESOLUTIONS)[:, None], torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    places = (points[:, None] * resolutions)[:, :, None]
    nodes = places.long() + corners
    return points, nodes[..., 0] * (resolutions + 1) + nodes[..., 1], (1 - (places - nodes).abs()).prod(3)


class _Grids(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        # Flat, as grid libraries keep them. Preconditioning their rows would cost far more than the model does.
        tables = (torch.empty((cells + 1) ** 2 * features).uniform_(-1e-4, 1e-4) for cells in _RESOLUTIONS)
        self.features = features
        self.tables, self.decoder = nn.ParameterList(tables), mlp((features * len(_RESOLUTIONS), 16, 3))

    def forward(self, corners: Tensor, shares: Tensor, colours: Tensor) -> Tensor:
        levels = zip(self.tables, corners.unbind(1), shares[..., None].unbind(1), strict=True)
        features = [(F.embedding(ids, table.view(-1, self.features)) * share).sum(1) for table, ids, share in levels]
        return F.mse_loss(self.decoder(torch.cat(features, 1)), colours)


def grids(rng: np.random.Generator) -> Task:
    """Interpolated feature grids at three resolutions, which start near zero, and a small decoder fit a picture."""
    points, corners, shares = _cells()
    colours = F.grid_sample(_picture(rng, 3, 48)[None], 2 * points[None, None] - 1, align_corners=True)[0, :, 0].T
    data = (corners, shares, colours.contiguous() + noise(rng, colours, 0.003, 0.05))
    return in_batches(Blueprint(_Grids, (2,)), own_loss, data, pick(rng, (32, 128)))


@cache
def _rays() -> Tensor:
    """`[ROWS, samples]` pixels along straight lines."""
    ends = uniform(np.random.default_rng(11), 2, ROWS, 1, 2) * (_SIDE + 4) - 2
    places = torch.lerp(ends[0], ends[1], torch.linspace(0, 1, 16)[:, None]).clamp(0, _SIDE - 1).round().long()
    return places[..., 0] * _SIDE + places[..., 1]


class _Scan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.background = nn.Parameter(torch.zeros(_SIDE, _SIDE)), nn.Parameter(torch.zeros(()))
        self.smoothness = nn.Buffer(torch.zeros(()))

    def forward(self, rays: Tensor, readings: Tensor) -> Tensor:
        predicted = F.embedding(rays, self.image.view(-1, 1)).sum((1, 2)) + self.background
        return F.mse_loss(predicted, readings) + self.smoothness * _total_variation(self.image)


def tomography(rng: np.random.Generator) -> Task:
    """An image is recovered from batches of its sums along rays, under a total-variation prior."""
    unit, rays = log_uniform(rng, 0.1, 10), _rays()
    readings = _picture(rng, 1, _SIDE).flatten()[rays].sum(1) + rng.uniform(0, 2)
    model = Blueprint(_Scan, weights={"smoothness": torch.tensor(unit * log_uniform(rng, 0.003, 0.3))})
    return in_batches(model, own_loss, (rays, unit * (readings + noise(rng, readings, 0.03, 0.6))), 64)


class _Blurred(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Parameter(torch.zeros(_SIDE, _SIDE))
        self.blur, self.smoothness = nn.Buffer(torch.eye(_SIDE)), nn.Buffer(torch.zeros(()))

    def forward(self, exposures: Tensor) -> Tensor:
        misfit = (self.blur @ self.image @ self.blur.T - exposures).square().mean()
        return misfit + self.smoothness * _total_variation(self.image)


def deblurring(rng: np.random.Generator) -> Task:
    """An image is recovered from one blurred exposure, under a total-variation prior. A second exposure validates."""
    unit, pixels = log_uniform(rng, 0.3, 30), torch.arange(_SIDE)
    blur = (-(((pixels[:, None] - pixels) / rng.uniform(0.7, 2)) ** 2) / 2).softmax(1)
    exposures = (blur @ _picture(rng, 1, _SIDE) @ blur.T).expand(2, -1, -1)
    weights = {"blur": blur, "smoothness": torch.tensor(unit * log_uniform(rng, 1e-5, 3e-3))}
    data = (unit * (exposures + noise(rng, exposures, 0.001, 0.03)),)
    return in_one_batch(Blueprint(_Blurred, weights=weights), own_loss, data, 1)


class _Mixture(nn.Module):
    def __init__(self, components: int, dimensions: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.randn(components, dimensions))
        self.log_scales = nn.Parameter(torch.zeros(components, dimensions))
        self.logits = nn.Parameter(torch.zeros(components))

    def forward(self, points: Tensor) -> Tensor:
        scores = (points[:, None] - self.means) * (-self.log_scales).exp()
        surprises = (scores.square() / 2 + self.log_scales + math.log(2 * math.pi) / 2).sum(2)
        return -(self.logits.log_softmax(0) - surprises).logsumexp(1).mean() / points.shape[1]


def mixture(rng: np.random.Generator) -> Task:
    """The means, log-scales and logits of a Gaussian mixture, by maximum likelihood."""
    components, dimensions = pick(rng, ((12, 4), (8, 10)))
    centres = normal(rng, components, dimensions) * log_uniform(rng, 1.5, 10)
    # Narrower clusters would make the loss negative.
    scales = 0.3 + uniform(rng, components, dimensions) * log_uniform(rng, 0.1, 1.5)
    clusters = zipf(rng, components, rng.uniform(0, 2), ROWS)
    points = centres[clusters] + scales[clusters] * normal(rng, ROWS, dimensions)
    return in_batches(Blueprint(_Mixture, (components, dimensions)), own_loss, (points,), 32)


class _Layout(nn.Module):
    def __init__(self, points: int) -> None:
        super().__init__()
        self.coordinates = nn.Parameter(torch.randn(points, 2))

    def forward(self, pairs: Tensor, distances: Tensor, importance: Tensor) -> Tensor:
        first, second = F.embedding(pairs, self.coordinates).unbind(1)
        return (importance * (((first - second).square().sum(1) + 1e-8).sqrt() - distances).square()).mean()


def layout(rng: np.random.Generator) -> Task:
    """Points in the plane are placed to match their distances in five dimensions, by weighted stress."""
    points, batch_size = pick(rng, ((40, 16), (72, 128)))
    places = normal(rng, points, 5) * torch.tensor([1, rng.uniform(0.4, 1), *[log_uniform(rng, 0.02, 0.3)] * 3])
    first = integers(rng, points, ROWS)
    second = (first + 1 + integers(rng, points - 1, ROWS)) % points
    distances = (places[first] - places[second]).norm(dim=1) * noise(rng, first, 0.01, 0.1).exp()
    importance = (distances + 0.1) ** -rng.uniform(0, 2)
    data = (torch.stack([first, second], 1), distances * log_uniform(rng, 0.3, 10), importance)
    return in_batches(Blueprint(_Layout, (points,)), own_loss, data, batch_size)


_CONSTANTS = ("amplitude", "decay", "height", "centre", "width", "baseline")


def _spectrum(x: Tensor, constants: dict[str, Tensor]) -> Tensor:
    amplitude, decay, height, centre, width, baseline = (constants[name] for name in _CONSTANTS)
    return amplitude * (-decay.abs() * x).exp() + height / (1 + ((x - centre) / width).square()) + baseline


class _Curve(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.constants = nn.ParameterDict({name: nn.Parameter(torch.ones(())) for name in _CONSTANTS})

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(_spectrum(x, dict(self.constants)), y)


def curve(rng: np.random.Generator) -> Task:
    """Six scalars of very different sizes, for a peak on a decaying background, start from a rough guess."""
    span, height = log_uniform(rng, 0.3, 30), log_uniform(rng, 0.3, 30)
    sizes = torch.tensor([2 * height, 4 / span, height, span / 2, span / 12, height / 4])
    truth = sizes * (normal(rng, 6) * torch.tensor([0.7, 0.5, 0.5, 0.15, 0.4, 1])).exp()
    x = span * uniform(rng, ROWS)
    y = _spectrum(x, dict(zip(_CONSTANTS, truth, strict=True))) + height * noise(rng, x, 0.003, 0.1)
    guess = {f"constants.{name}": size for name, size in zip(_CONSTANTS, sizes, strict=True)}
    return in_batches(Blueprint(_Curve, weights=guess), own_loss, (x, y), 32)


class _Polyadic(nn.Module):
    def __init__(self, sides: tuple[int, ...], rank: int) -> None:
        super().__init__()
        self.factors = nn.ParameterList(torch.randn(side, rank) * 0.3 for side in sides)

    def forward(self, places: Tensor, values: Tensor) -> Tensor:
        first, second, third = map(F.embedding, places.unbind(1), self.factors)
        return F.mse_loss((first * second * third).sum(1), values)


def polyadic(rng: np.random.Generator) -> Task:
    """CP factorisation of a three-way tensor, from noisy entries. It starts near a saddle."""
    sides, rank = pick(rng, (((20, 16, 12), 6), ((40, 30, 8), 10)))
    places, collinearity = [integers(rng, side, ROWS) for side in sides], rng.uniform(0, 1)
    first, second, third = ((normal(rng, n, rank) + collinearity)[ids] for n, ids in zip(sides, places, strict=True))
    values = (first * second * third) @ torch.arange(1, rank + 1) ** -rng.uniform(0.3, 1.5)
    values = (values / values.std() + noise(rng, values, 0.02, 0.4)) * log_uniform(rng, 0.3, 5)
    return in_batches(Blueprint(_Polyadic, (sides, rank)), own_loss, (torch.stack(places, 1), values), 64)


class _AutoDecoder(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.codes, self.decoder = nn.Embedding(items, 6), mlp((6 + 2, 24, 24, 4))
        nn.init.normal_(self.codes.weight, std=0.01)

    def forward(self, items: Tensor, points: Tensor, values: Tensor) -> Tensor:
        codes = self.codes(items)
        return F.mse_loss(self.decoder(torch.cat([codes, points], 1)), values) + 1e-3 * codes.square().mean()


def latents(rng: np.random.Generator) -> Task:
    """Each of many functions has a latent code, which is seldom in a batch, and all share one decoder."""
    count = pick(rng, _TABLE_ROWS)
    items, points = zipf(rng, count, rng.uniform(0, 1), ROWS), normal(rng, ROWS, 2)
    causes = torch.cat([normal(rng, count, 3)[items], points], 1)
    values = (causes @ normal(rng, 5, 16) * log_uniform(rng, 0.2, 0.6)).tanh() @ normal(rng, 16, 4) / 3
    data = (items, points, values + noise(rng, values, 0.02, 0.2))
    return in_batches(Blueprint(_AutoDecoder, (count,)), own_loss, data, 32)


class _ItemResponse(nn.Module):
    def __init__(self, players: int, items: int) -> None:
        super().__init__()
        self.ability = nn.Parameter(torch.zeros(players))
        self.difficulty, self.discrimination = nn.Parameter(torch.zeros(items)), nn.Parameter(torch.ones(items))

    def forward(self, players: Tensor, items: Tensor, solved: Tensor) -> Tensor:
        lead = self.ability.gather(0, players) - self.difficulty.gather(0, items)
        return F.binary_cross_entropy_with_logits(self.discrimination.gather(0, items) * lead, solved)


def ratings(rng: np.random.Generator) -> Task:
    """An item-response model, which has only vectors, rates players of whom most are rare."""
    players, items = zipf(rng, 400, rng.uniform(0.6, 1.3), ROWS), zipf(rng, 60, rng.uniform(0, 1), ROWS)
    lead = (normal(rng, 400)[players] - normal(rng, 60)[items] + rng.normal(0, 0.5)) * log_uniform(rng, 1, 4)
    solved = uniform(rng, ROWS) < (lead * (0.4 * normal(rng, 60)).exp()[items]).sigmoid()
    data = (players, items, solved.float())
    return in_batches(Blueprint(_ItemResponse, (400, 60)), own_loss, data, pick(rng, (32, 128)), 2048)


class _SkipGram(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.words, self.contexts = nn.Embedding(words, width), nn.Embedding(words, width)
        nn.init.uniform_(self.words.weight, -0.5 / width, 0.5 / width)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, words: Tensor, contexts: Tensor) -> Tensor:
        """The first of `[examples, contexts]` is the true one."""
        scores = (self.words(words)[:, None] * self.contexts(contexts)).sum(2)
        return (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean()


def skip_gram(rng: np.random.Generator) -> Task:
    """Word vectors by negative sampling, with an output table that starts at zero."""
    count, exponent = pick(rng, _TABLE_ROWS), rng.uniform(0.7, 1.2)
    affinity = normal(rng, count, 6) @ normal(rng, 6, count) * log_uniform(rng, 0.7, 2)
    chances = (affinity - exponent * torch.arange(3, count + 3).log()).softmax(1)
    neighbours = torch.searchsorted(chances.cumsum(1), uniform(rng, count, 512)).clamp(max=count - 1)
    words = zipf(rng, count, exponent, ROWS)
    true = neighbours[words, integers(rng, 512, ROWS)]
    contexts = torch.cat([true[:, None], zipf(rng, count, 0.75 * exponent, ROWS, 4)], 1)
    return in_batches(Blueprint(_SkipGram, (count, 8)), own_loss, (words, contexts), 32)


class _Prompted(nn.Module):
    def __init__(self, prompts: int) -> None:
        super().__init__()
        self.prompts = nn.Parameter(torch.randn(prompts, 24) * 0.02)
        self.first, self.second, self.last = FrozenLinear(24 + 8, 24), FrozenLinear(24, 24), FrozenLinear(24, 8)

    def predict(self, ids: Tensor, x: Tensor) -> Tensor:
        x = torch.cat([F.embedding(ids, self.prompts), x], 1)
        return self.last(self.second(self.first(x).tanh()).tanh())

    def forward(self, ids: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.predict(ids, x), y)


def prompt(rng: np.random.Generator) -> Task:
    """Only the prompts in front of a frozen random network are trained, one for each of six behaviours."""
    teacher, gain = _Prompted(6).requires_grad_(False), log_uniform(rng, 0.8, 2)
    for layer in (teacher.first, teacher.second, teacher.last):
        layer.weight.copy_(normal(rng, *layer.weight.shape) * gain / layer.weight.shape[1] ** 0.5)
    teacher.prompts.copy_(normal(rng, 6, 24) * log_uniform(rng, 0.3, 1.5))
    ids, x = integers(rng, 6, ROWS), normal(rng, ROWS, 8)
    y = teacher.predict(ids, x)
    model = Blueprint(_Prompted, (6,), weights=dict(teacher.named_buffers()))
    return in_batches(model, own_loss, (ids, x, y + noise(rng, y, 0.02, 0.3)), 16)


KINDS = (grids, tomography, deblurring, mixture, layout, curve, polyadic, latents, ratings, skip_gram, prompt)

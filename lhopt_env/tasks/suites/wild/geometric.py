"""Models with no layer at all, whose parameters are positions, angles and sizes."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator, pixels_of
from lhopt_env.tasks.task import Task

ENTITIES, RELATIONS = 1000, 16


class RotatE(nn.Module):
    """Sun et al. (2019): a relation rotates complex embeddings. False tails count by how plausible they look."""

    MARGIN, SIZE = 6.0, 16
    RANGE = (MARGIN + 2) / SIZE

    def __init__(self) -> None:
        super().__init__()
        self.entity_embedding = nn.Parameter(torch.empty(ENTITIES, 2 * self.SIZE).uniform_(-self.RANGE, self.RANGE))
        self.relation_embedding = nn.Parameter(torch.empty(RELATIONS, self.SIZE).uniform_(-self.RANGE, self.RANGE))

    def forward(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        """`tails` is `[triples, candidates]`, with the true one first."""
        real, imaginary = self.entity_embedding.index_select(0, heads).chunk(2, dim=1)
        phase = self.relation_embedding.index_select(0, relations) * (math.pi / self.RANGE)
        cos, sin = phase.cos(), phase.sin()
        rotated = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=1)
        candidates = self.entity_embedding.index_select(0, tails.flatten()).unflatten(0, tails.shape)
        across, up = (rotated[:, None] - candidates).square().chunk(2, dim=2)
        scores = self.MARGIN - (across + up + 1e-12).sqrt().sum(2)
        true, false = scores[:, 0], scores[:, 1:]
        return -(F.logsigmoid(true) + (false.detach().softmax(1) * F.logsigmoid(-false)).sum(1)).mean() / 2


def knowledge_graph() -> Task:
    """Entities have hidden places. Each relation moves a head, and links it to the entities nearest to there."""
    rng, links = generator(13), 5
    places = rng.uniform(0, 1, (ENTITIES, 3))
    moves = rng.uniform(-0.3, 0.3, (RELATIONS, 3))
    nearest = np.stack([np.square((places + move)[:, None] - places).sum(2).argsort()[:, :links] for move in moves])
    order = rng.permutation(nearest.size)
    relations, heads, _ = np.unravel_index(order, nearest.shape)
    tails = np.column_stack([nearest.flat[order], rng.randint(ENTITIES, size=(nearest.size, 8))])
    return on_rows(RotatE, heads, relations, tails, held=4096, batch_size=256, steps=320)


class Splats(nn.Module):
    """Kerbl et al. (2023) in two dimensions: Gaussians, blended from front to back under an absolute loss.

    They start round and faint, spread evenly, and as wide as their spacing. None is split or pruned.
    """

    SIDE = 10

    def __init__(self) -> None:
        super().__init__()
        count, spacing = self.SIDE**2, 2 / self.SIDE
        cells = torch.cartesian_prod(*[torch.arange(self.SIDE)] * 2)[torch.randperm(count)]
        self.means = nn.Parameter((cells + torch.rand(count, 2)) * spacing - 1)
        self.log_scales = nn.Parameter(torch.full((count, 2), math.log(spacing / 2)))
        self.angles = nn.Parameter(math.pi * torch.rand(count))
        self.opacity_logits = nn.Parameter(torch.full((count, 1), 0.1).logit())
        self.colour_logits = nn.Parameter(torch.rand(count, 3))

    def render(self, points: Tensor) -> Tensor:
        """`[pixels, 3]` colours on black, at `[pixels, 2]` places."""
        cos, sin = self.angles.cos(), self.angles.sin()
        axes = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2) / self.log_scales.exp()[:, :, None]
        distances = (axes @ points.T - axes @ self.means[:, :, None]).square().sum(1)
        # A tail is cut off, as a rasteriser cuts it, before it reaches numbers that are slow to compute with.
        alpha = 0.99 * self.opacity_logits.sigmoid() * (-distances.clamp(max=40) / 2).exp()
        log_clear = (-alpha).log1p()
        return (alpha * (log_clear.cumsum(0) - log_clear).exp()).T @ self.colour_logits.sigmoid()

    def forward(self, points: Tensor, colours: Tensor) -> Tensor:
        return F.l1_loss(self.render(points), colours)


def splatting() -> Task:
    """The picture is of nine garments, each dyed in a colour of its own."""
    dyes = torch.from_numpy(generator(14).uniform(0.2, 1, (9, 3, 1, 1)))
    garments = data.fashion("t10k")[0][25:34].double() * dyes
    mosaic = garments.view(3, 3, 3, 14, 14).permute(2, 0, 3, 1, 4).reshape(1, 3, 42, 42)
    return on_rows(Splats, *pixels_of(mosaic, 168), held=4096, batch_size=256, steps=200)

"""Generative and contrastive learning. Each draws noise in its loss, in validation too."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import digits
from lhopt_env.tasks.task import Task


class VAE(nn.Module):
    """Kingma and Welling (2014). The loss is summed over the pixels, so it is near 100."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = models.mlp([196, 48, 16]), models.mlp([8, 48, 196])

    def forward(self, images: Tensor) -> Tensor:
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, images, reduction="sum") + divergence) / len(images)


def vae() -> Task:
    return on_rows(VAE, data.fashion("train")[0].flatten(1), held=2048, batch_size=32, steps=240)


class Diffusion(nn.Module):
    """Predicts the noise (Ho et al. 2020) under a cosine schedule. Its output layer starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.logspace(0, 2, 8))
        self.stem, self.time, self.head = nn.Linear(64, 80), nn.Linear(16, 80), nn.Linear(80, 64)
        self.block = nn.Sequential(nn.LayerNorm(80), models.mlp([80, 80, 80], nn.SiLU))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        angle, noise = torch.rand_like(images[:, :1]) * torch.pi / 2, torch.randn_like(images)
        x, phases = self.stem(angle.cos() * images + angle.sin() * noise), angle * self.frequencies
        x = x + self.block(x + self.time(torch.cat([phases.sin(), phases.cos()], dim=1)))
        return F.mse_loss(self.head(x), noise)


def diffusion() -> Task:
    return on_rows(Diffusion, 2 * digits()[0] - 1, held=512, batch_size=32, steps=240)


class SimCLR(nn.Module):
    """Chen et al. (2020): tells the other view of each image from all else in the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = models.mlp([196, 48, 48, 16], norm=nn.BatchNorm1d)

    def forward(self, images: Tensor) -> Tensor:
        views = images.repeat(2, 1)
        views = views * (torch.rand_like(views) > 0.4) * (0.6 + 0.8 * torch.rand_like(views[:, :1]))
        codes, own = F.normalize(self.encoder(views)), torch.arange(len(views), device=views.device)
        logits = (codes @ codes.T / 0.2).masked_fill(own[:, None] == own, -torch.inf)
        return F.cross_entropy(logits, own.roll(len(images)))


def contrastive() -> Task:
    return on_rows(SimCLR, data.fashion("train")[0].flatten(1), held=1024, batch_size=32, steps=144, held_batch_size=64)

"""Models that run through time, and are no transformers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import digits, generator, thumbnails
from lhopt_env.tasks.task import Task

BLANK = 10


class S4D(nn.Module):
    """Gu et al. (2022), with their linear initialisation. A complex number is stored as a pair of reals."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.log_dt = nn.Parameter(torch.empty(width).uniform_(math.log(1e-3), math.log(1e-1)))
        self.log_A_real = nn.Parameter(torch.full((width, modes), math.log(0.5)))
        self.A_imag = nn.Parameter(math.pi * torch.arange(modes).repeat(width, 1))
        self.C, self.D = nn.Parameter(torch.randn(width, modes, 2) / 2**0.5), nn.Parameter(torch.randn(width))

    def kernel(self, length: int) -> Tensor:
        """`[width, length]`: the response to an impulse, under a zero-order hold."""
        poles = torch.complex(-self.log_A_real.exp(), self.A_imag)
        exponents, times = poles * self.log_dt.exp()[:, None], torch.arange(length, device=poles.device)
        residues = torch.view_as_complex(self.C) * (exponents.exp() - 1) / poles
        return 2 * (residues[:, :, None] * (exponents[:, :, None] * times).exp()).sum(1).real

    def forward(self, x: Tensor) -> Tensor:
        """`x` is `[examples, width, length]`."""
        length = x.shape[2]
        spectrum = torch.fft.rfft(x, 2 * length) * torch.fft.rfft(self.kernel(length), 2 * length)
        return torch.fft.irfft(spectrum)[:, :, :length] + x * self.D[:, None]


class StateSpaceClassifier(nn.Module):
    def __init__(self, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(14, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(S4D(width, modes=8) for _ in range(depth))
        self.mixers = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))

    def forward(self, rows: Tensor) -> Tensor:
        x = self.encoder(rows)
        for layer, mixer, norm in zip(self.layers, self.mixers, self.norms, strict=True):
            x = norm(x + F.glu(mixer(F.gelu(layer(x.mT).mT))))
        return self.decoder(x.mean(1))


def state_space() -> Task:
    """Each image is read as a sequence of its rows."""
    (images, labels), loss = data.fashion("train"), models.classification_loss
    return on_rows(StateSpaceClassifier, images[:, 0], labels, held=2048, batch_size=48, steps=140, loss=loss)


class Recogniser(nn.Module):
    """Convolutions along a line with a residual block, as in Jasper (Li et al. 2019), under the CTC loss."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(8, width, 9, 4, padding=2, bias=False), nn.BatchNorm1d(width), nn.ReLU())
        self.block = nn.Sequential(nn.Conv1d(width, width, 3, padding=1, bias=False), nn.BatchNorm1d(width))
        self.head = nn.Conv1d(width, BLANK + 1, 1)

    def forward(self, lines: Tensor, texts: Tensor, lengths: Tensor) -> Tensor:
        """Graves et al. (2006). `lines` is `[examples, rows, columns]`, and each of `texts` counts up to its length."""
        x = self.stem(lines)
        log_chances = self.head((x + self.block(x)).relu()).permute(2, 0, 1).log_softmax(2)
        return F.ctc_loss(log_chances, texts, torch.full_like(lengths, len(log_chances)), lengths, blank=BLANK)


def ctc() -> Task:
    """Noisy lines of one to three digits at uneven distances. The held-out lines are of held-out digits."""
    rng, (images, labels), size, held = generator(15), digits(), 16_000, 1024
    chosen = np.concatenate([rng.randint(400, size=(held, 3)), rng.randint(400, len(labels), (size - held, 3))])
    starts, lengths = rng.randint(7, 11, (size, 3)).cumsum(1) - 7, rng.randint(1, 4, size)
    lines = rng.randint(-4, 5, (size, 8, 33)) / 16
    for line, indices, places, length in zip(lines, chosen, starts, lengths, strict=True):
        for index, start in zip(indices[:length], places, strict=False):
            line[:, start : start + 8] += images[index].reshape(8, 8)
    return on_rows(Recogniser, lines, labels[chosen], lengths, held=held, batch_size=48, steps=220)


class Spike(torch.autograd.Function):
    """A step at zero, with the slope of a fast sigmoid (Zenke and Ganguli 2018)."""

    @staticmethod
    def forward(context: Any, excess: Tensor) -> Tensor:
        context.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + 25 * context.saved_tensors[0].abs()).square()


class SpikingClassifier(nn.Module):
    """Leaky integrate-and-fire neurons that learn their leak and threshold, and a read-out that only integrates.

    The image drives them with a constant current. As in Neftci et al. (2019), the reset passes no gradient.
    """

    TICKS = 8

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.synapses, self.readout = nn.Linear(49, width), nn.Linear(width, 10)
        self.beta, self.threshold = nn.Parameter(torch.full((width,), 0.9)), nn.Parameter(torch.tensor(1.0))

    def forward(self, brightness: Tensor) -> Tensor:
        current, beta = self.synapses(brightness), self.beta.clamp(0, 1)
        potential, spikes = torch.zeros_like(current), []
        for _ in range(self.TICKS):
            potential = current.addcmul(beta, potential)
            spikes.append(Spike.apply(potential - self.threshold))
            potential = potential - (spikes[-1] * self.threshold).detach()
        return self.readout(torch.stack(spikes)).sum(0)


def spiking() -> Task:
    (levels, labels), loss = thumbnails(), models.classification_loss
    return on_rows(SpikingClassifier, levels.double() / 255, labels, held=4096, batch_size=128, steps=200, loss=loss)

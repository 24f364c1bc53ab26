"""A network that plays a synthesiser, and is judged by the sound."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task

SAMPLES, HARMONICS, BANDS = 256, 12, 8
LOWEST = 1 / 50  # In cycles per sample. An octave higher, the last harmonic is still below Nyquist's limit.


def spectral_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """The absolute error of spectrograms and of their logs, at two resolutions. Sounds are `[notes, samples]`."""
    errors = []
    for size in (64, 256):
        window = torch.hann_window(size, device=found.device)
        one, other = (torch.fft.rfft(sound.unfold(1, size, size // 2) * window).abs() for sound in (found, wanted))
        errors.append(F.l1_loss(one, other) + F.l1_loss((one + 1e-3).log(), (other + 1e-3).log()))
    return torch.stack(errors).sum()


class Synthesiser(nn.Module):
    """DDSP (Engel et al. 2020) for steady notes: a decoder sets the levels of harmonics and of bands of noise."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = models.mlp([2, 48, 48, 1 + HARMONICS + BANDS], nn.LeakyReLU, nn.LayerNorm)
        self.offsets = nn.Buffer(torch.tensor([0.0] * (1 + HARMONICS) + [-5.0] * BANDS))  # The noise starts quiet.
        self.angles = nn.Buffer(2 * math.pi * torch.arange(1, HARMONICS + 1)[:, None] * torch.arange(SAMPLES))

    def play(self, controls: Tensor) -> Tensor:
        """`[notes, samples]`, from each note's pitch in octaves and its loudness."""
        levels = 2 * (self.decoder(controls) + self.offsets).sigmoid() ** math.log(10) + 1e-7
        amplitude, shares, bands = levels.split([1, HARMONICS, BANDS], dim=1)
        waves = (LOWEST * 2 ** controls[:, :1, None] * self.angles).sin()
        tone = ((amplitude * shares / shares.sum(1, keepdim=True))[:, None] @ waves)[:, 0]
        response = F.interpolate(bands[:, None], SAMPLES // 2 + 1, mode="linear", align_corners=True)[:, 0]
        return tone + torch.fft.irfft(response * torch.fft.rfft(2 * torch.rand_like(tone) - 1))

    def forward(self, controls: Tensor, sounds: Tensor) -> Tensor:
        return spectral_loss(self.play(controls), sounds)


def synthesiser() -> Task:
    """An instrument whose body has three resonances. Louder notes are brighter, and have more breath."""
    rng, size, numbers = generator(29), 4096, np.arange(1, HARMONICS + 1)
    pitches, loudness = np.arange(13) / 12, rng.rand(size, 1)
    keys, frequencies = rng.randint(len(pitches), size=size), LOWEST * 2 ** pitches[:, None] * numbers
    body = 0.1 + (1 / (1 + ((frequencies[:, :, None] - np.array([0.06, 0.15, 0.27])) / 0.015) ** 2)).sum(2)
    levels = 0.5 * 10 ** (loudness - 1) * body[keys] * numbers ** (loudness - 1.5)
    sounds = 0.01 * 10 ** (loudness - 1) * rng.randn(size, SAMPLES)
    for key, waves in enumerate(np.sin(2 * np.pi * frequencies[:, :, None] * np.arange(SAMPLES))):
        sounds[keys == key] += levels[keys == key] @ waves
    controls = np.column_stack([pitches[keys], loudness])
    return on_rows(Synthesiser, controls, recorded(sounds), held=512, batch_size=12, steps=190)

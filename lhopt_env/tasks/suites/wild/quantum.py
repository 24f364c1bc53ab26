"""A wave function that is trained on its own samples."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator
from lhopt_env.tasks.task import Task

SPINS = 10
GROUND_ENERGY = -2 / math.sin(math.pi / (2 * SPINS))


class BoltzmannState(nn.Module):
    """Carleo and Troyer (2017): a restricted Boltzmann machine for a ring of Ising spins in the critical field.

    The ring is small enough to list its states, so samples are exact and need no Markov chain. The loss has the
    gradient that variational Monte Carlo estimates from them, and the value of the exact energy above the ground
    state's, which is positive.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.visible_bias = nn.Linear(SPINS, 2 * SPINS), nn.Parameter(torch.empty(SPINS))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.05)
        states, bits = torch.arange(2**SPINS)[:, None], 2 ** torch.arange(SPINS)
        self.spins, self.flipped = nn.Buffer(torch.where(states & bits > 0, 1.0, -1.0)), nn.Buffer(states ^ bits)
        self.bonds = nn.Buffer((self.spins * self.spins.roll(1, 1)).sum(1))

    def log_amplitude(self, spins: Tensor) -> Tensor:
        angles = self.hidden(spins)
        return spins @ self.visible_bias + (F.softplus(2 * angles) - angles).sum(1)

    def forward(self, quantiles: Tensor) -> Tensor:
        """Each of `quantiles`, from 0 to 1, picks one state."""
        with torch.no_grad():
            # The energy is a small difference of large numbers, which float32 could round to below zero.
            chances = (2 * self.log_amplitude(self.spins).double()).softmax(0)
            amplitudes = chances.sqrt()
            applied = -self.bonds * amplitudes - amplitudes.take(self.flipped).sum(1)
            drawn = torch.searchsorted(chances.cumsum(0)[:-1], quantiles.double())
            local = (applied[drawn] / amplitudes[drawn]).to(quantiles.dtype)
        surrogate = 2 * ((local - local.mean()) * self.log_amplitude(self.spins[drawn])).mean()
        return (amplitudes @ applied - GROUND_ENERGY).to(surrogate.dtype) + (surrogate - surrogate.detach())


def wave_function() -> Task:
    return on_rows(BoltzmannState, generator(24).rand(420_000), held=128, batch_size=128, steps=400)

"""Models of the physical sciences, on data from simulations and formulas."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task

INTERVAL = 0.25
ATOMS, SPECIES = 5, 3


def runge_kutta(field: Callable[[Any], Any], state: Any, step: float) -> Any:
    """One step of the classical method of order four, on an array or a tensor."""
    first = field(state)
    second = field(state + step / 2 * first)
    third = field(state + step / 2 * second)
    return state + step / 6 * (first + 2 * (second + third) + field(state + step * third))


class NeuralODE(nn.Module):
    """Chen et al. (2018), with small normal weights and an absolute loss. The gradient passes through the solver."""

    def __init__(self) -> None:
        super().__init__()
        self.field = models.mlp([2, 64, 2], nn.Tanh)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1 if weight.ndim == 2 else 0)

    def forward(self, paths: Tensor) -> Tensor:
        """`paths` is `[examples, times, 2]`."""
        states = [paths[:, 0]]
        for _ in range(paths.shape[1] - 1):
            states.append(runge_kutta(self.field, states[-1], INTERVAL))
        return F.l1_loss(torch.stack(states[1:], dim=1), paths[:, 1:])


def neural_ode() -> Task:
    """Short pieces of the paths of Van der Pol's oscillator, measured with noise."""

    def oscillator(state: np.ndarray) -> np.ndarray:
        position, velocity = state.T
        return np.stack([velocity, (1 - position**2) * velocity - position], axis=1)

    rng, finer = generator(16), 5
    states = [rng.uniform(-2.5, 2.5, (20_000, 2))]
    for _ in range(3 * finer):
        states.append(runge_kutta(oscillator, states[-1], INTERVAL / finer))
    paths = np.stack(states[::finer], axis=1)
    return on_rows(NeuralODE, recorded(paths + 0.01 * rng.randn(*paths.shape)), held=2048, batch_size=96, steps=200)


class FourierLayer(nn.Module):
    """Mixes the channels of each low frequency, and of each point. A complex weight is stored as a pair of reals."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.spectral = nn.Parameter(torch.rand(width, width, modes, 2) / width**2)
        self.pointwise = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        low = torch.fft.rfft(x)[:, :, : self.spectral.shape[2]]
        mixed = torch.einsum("eim,iom->eom", low, torch.view_as_complex(self.spectral))
        return torch.fft.irfft(mixed, x.shape[2]) + self.pointwise(x)


class FourierOperator(nn.Module):
    """Li et al. (2021). The loss is the mean of the examples' relative errors, in the Euclidean norm."""

    def __init__(self, width: int = 12, modes: int = 8) -> None:
        super().__init__()
        self.lift, self.project = nn.Linear(2, width), models.mlp([width, 24, 1], nn.GELU)
        self.layers = nn.Sequential(FourierLayer(width, modes), nn.GELU(), FourierLayer(width, modes))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        grid = torch.linspace(0, 1, before.shape[1], device=before.device).expand_as(before)
        found = self.project(self.layers(self.lift(torch.stack([before, grid], dim=2)).mT).mT)[:, :, 0]
        return ((found - after).norm(dim=1) / after.norm(dim=1)).mean()


def solve_burgers(start: np.ndarray, viscosity: float, time: float) -> np.ndarray:
    """`[examples, points]` of mean zero on a circle of length 2 pi, after `time`, by Cole's and Hopf's transform."""
    waves = np.arange(start.shape[1] // 2 + 1)
    heat = np.exp(-np.fft.irfft(np.fft.rfft(start) / (1j * waves.clip(1))) / (2 * viscosity))
    spectrum = np.fft.rfft(heat) * np.exp(-viscosity * waves**2 * time)
    return -2 * viscosity * np.fft.irfft(1j * waves * spectrum) / np.fft.irfft(spectrum)


def neural_operator() -> Task:
    rng, size, waves = generator(17), 10_000, np.arange(1, 7)
    angles = waves[:, None] * np.linspace(0, 2 * np.pi, 128, endpoint=False)
    cosines, sines = rng.uniform(-1, 1, (2, size, len(waves))) / waves
    before = cosines @ np.cos(angles) + sines @ np.sin(angles)
    columns = (recorded(state[:, ::4]) for state in (before, solve_burgers(before, viscosity=0.15, time=1.0)))
    return on_rows(FourierOperator, *columns, held=1024, batch_size=16, steps=160)


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x) - math.log(2)


class SchNet(nn.Module):
    """Schütt et al. (2017), with one interaction. The forces are minus the energy's gradient, and weigh far more."""

    CUTOFF = 4.0

    def __init__(self, width: int = 16, radials: int = 16) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, self.CUTOFF, radials))
        self.others = nn.Buffer(torch.stack([(torch.arange(1, ATOMS) + atom) % ATOMS for atom in range(ATOMS)]))
        self.embedding, self.message = nn.Embedding(SPECIES, width), nn.Linear(width, width, bias=False)
        self.filters = models.mlp([radials, width, width], ShiftedSoftplus)
        self.update = models.mlp([width, width, width], ShiftedSoftplus)
        self.readout = models.mlp([width, width // 2, 1], ShiftedSoftplus)
        self.reference_energies = nn.Parameter(torch.zeros(SPECIES))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def energy(self, species: Tensor, positions: Tensor) -> Tensor:
        """Of each molecule, from `[molecules, atoms]` and `[molecules, atoms, 3]`."""
        distances = (positions[:, :, None] - positions[:, self.others]).norm(dim=3, keepdim=True)
        radial = (-((distances - self.centres) / self.centres[1]).square() / 2).exp()
        envelope = ((distances * (math.pi / self.CUTOFF)).clamp(max=math.pi).cos() + 1) / 2
        x = self.embedding(species)
        x = x + self.update((self.message(x)[:, self.others] * self.filters(radial) * envelope).sum(2))
        return (self.readout(x)[:, :, 0] + self.reference_energies[species]).sum(1)

    def forward(self, species: Tensor, positions: Tensor, energies: Tensor, forces: Tensor) -> Tensor:
        with torch.enable_grad():
            found = self.energy(species, positions := positions.detach().requires_grad_())
            (slopes,) = torch.autograd.grad(found.sum(), positions, create_graph=self.training)
        return 0.05 * F.mse_loss(found, energies) + 0.95 * F.mse_loss(-slopes, forces)


def morse(species: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Energies and forces under Morse's (1929) pair potential, whose depth and length depend on both species."""
    pairs, apart = species[:, :, None] + species[:, None], positions[:, :, None] - positions[:, None]
    depths, lengths = (0.6 + 0.2 * pairs) * (1 - np.eye(ATOMS)), 1.3 + 0.1 * pairs
    distances = np.linalg.norm(apart, axis=3) + np.eye(ATOMS)
    decay = np.exp(1.2 * (lengths - distances))
    pushes = 2.4 * depths * decay * (decay - 1) / distances
    return (depths * decay * (decay - 2)).sum((1, 2)) / 2, (pushes[..., None] * apart).sum(2)


def potential() -> Task:
    """Clusters of three kinds of atom, shaken about a double pyramid. The energies have their mean removed."""
    rng, size = generator(18), 8000
    pyramids = np.array([[1, 0, 0], [-0.5, 0.87, 0], [-0.5, -0.87, 0], [0, 0, 1.35], [0, 0, -1.35]])
    species, positions = rng.randint(SPECIES, size=(size, ATOMS)), pyramids + rng.uniform(-0.3, 0.3, (size, ATOMS, 3))
    energies, forces = morse(species, positions)
    targets = recorded(energies - energies.mean()), recorded(forces + 0.02 * rng.randn(*forces.shape))
    return on_rows(SchNet, species, positions, *targets, held=1024, batch_size=8, steps=160)


class KANLayer(nn.Module):
    """Liu et al. (2024): each edge is a SiLU plus a cubic spline, which starts as small noise. The grid is fixed."""

    INTERVALS, DEGREE = 5, 3

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.knots = nn.Buffer(torch.arange(-self.DEGREE, self.INTERVALS + self.DEGREE + 1) * 2 / self.INTERVALS - 1)
        noise = (torch.rand(outputs, inputs, self.INTERVALS + self.DEGREE) - 0.5) * 0.3 / self.INTERVALS
        self.coefficients = nn.Parameter(noise)
        self.base_scale = nn.Parameter(torch.empty(outputs, inputs).uniform_(-1, 1) / inputs**0.5)
        self.spline_scale = nn.Parameter(torch.full((outputs, inputs), inputs**-0.5))

    def splines(self, x: Tensor) -> Tensor:
        """`[examples, inputs, splines]`, by Cox's and de Boor's recursion on even knots."""
        past = (x[:, :, None] - self.knots) * (self.INTERVALS / 2)
        bases = ((past[:, :, :-1] >= 0) & (past[:, :, 1:] < 0)).to(x.dtype)
        for degree in range(1, self.DEGREE + 1):
            rising, falling = past[:, :, : -degree - 1], -past[:, :, degree + 1 :]
            bases = (rising * bases[:, :, :-1] + falling * bases[:, :, 1:]) / degree
        return bases

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.coefficients * self.spline_scale[:, :, None]).flatten(1)
        return F.linear(F.silu(x), self.base_scale) + F.linear(self.splines(x).flatten(1), weights)


def kan() -> Task:
    """A composition of functions of one variable and sums, which is what the network is made for."""

    def network() -> nn.Module:
        return nn.Sequential(KANLayer(6, 12), KANLayer(12, 1))

    rng, size = generator(19), 30_000
    x = rng.uniform(-1, 1, (size, 6))
    signal = np.exp(np.sin(np.pi * x[:, :3]).mean(1) + x[:, 3] ** 2) + np.sin(2 * x[:, 4] + x[:, 5] ** 2)
    target = recorded(signal + 0.02 * rng.randn(size))[:, None]
    return on_rows(network, x, target, held=2048, batch_size=64, steps=240, loss=models.regression_loss)

"""Models that are fitted by a likelihood, or by a bound on one."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator, recorded, thumbnails
from lhopt_env.tasks.task import Task

LOG_TWO_PI = math.log(2 * math.pi)


class GlowStep(nn.Module):
    """Kingma and Dhariwal (2018): ActNorm, a linear map kept as its LU factors, and an affine coupling.

    ActNorm starts by standardising `sample`, the map as a rotation, and the coupling with a last layer of zeros.
    """

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        size = sample.shape[1]
        self.shift, self.log_scale = nn.Parameter(-sample.mean(0)), nn.Parameter(-sample.std(0).log())
        order, lower, upper = torch.linalg.lu(torch.linalg.qr(torch.randn(size, size).double()).Q)
        self.order, self.sign = nn.Buffer(order.float()), nn.Buffer(upper.diag().sign().float())
        self.lower, self.upper = (nn.Parameter(part.float().contiguous()) for part in (lower.tril(-1), upper.triu(1)))
        self.log_diagonal = nn.Parameter(upper.diag().abs().log().float())
        self.halves = [size // 2, size - size // 2]
        self.hidden, self.last = nn.Linear(self.halves[0], 48), nn.Linear(48, 2 * self.halves[1])
        self.log_gain = nn.Parameter(torch.zeros(2 * self.halves[1]))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mapped `[examples, size]`, and the log determinant of each example's Jacobian."""
        upper = self.upper.triu(1) + (self.sign * self.log_diagonal.exp()).diag()
        mixing = self.order @ (self.lower.tril(-1) @ upper + upper)
        kept, moved = F.linear((x + self.shift) * self.log_scale.exp(), mixing).split(self.halves, dim=1)
        shift, raw = (self.last(self.hidden(kept).relu()) * (3 * self.log_gain).exp()).chunk(2, dim=1)
        log_scale = F.logsigmoid(raw + 2)
        volume = (self.log_scale + self.log_diagonal).sum() + log_scale.sum(1)
        return torch.cat([kept, (moved + shift) * log_scale.exp()], dim=1), volume


class Glow(nn.Module):
    """The loss is in bits per pixel, of grey levels that are dequantised with uniform noise."""

    def __init__(self, levels: Tensor) -> None:
        super().__init__()
        self.steps, sample = nn.ModuleList(), self.dequantise(levels)
        for _ in range(2):
            self.steps.append(step := GlowStep(sample))
            sample = step(sample)[0].detach()

    @staticmethod
    def dequantise(levels: Tensor) -> Tensor:
        return (levels + torch.rand(levels.shape, device=levels.device)) / 256 - 0.5

    def forward(self, levels: Tensor) -> Tensor:
        x, volumes = self.dequantise(levels), []
        for step in self.steps:
            x, volume = step(x)
            volumes.append(volume)
        nats = (x.square().mean() + LOG_TWO_PI) / 2 - torch.cat(volumes).sum() / x.numel()
        return 8 + nats / math.log(2)


def flow() -> Task:
    levels, held = thumbnails()[0], 4096
    return on_rows(partial(Glow, levels[held : held + 256]), levels, held=held, batch_size=64, steps=160)


class SparseGP(nn.Module):
    """Hensman et al. (2013), whitened, with a length scale for each input. What is positive is a softplus from zero.

    The loss is minus the evidence lower bound, per example of a training set of `size`.
    """

    JITTER = 1e-4

    def __init__(self, inducing: Tensor, size: int) -> None:
        super().__init__()
        (points, inputs), self.size = inducing.shape, size
        self.inducing_points = nn.Parameter(inducing.clone())
        self.variational_mean = nn.Parameter(1e-3 * torch.randn(points))
        self.variational_root = nn.Parameter(torch.eye(points))
        self.raw_lengthscale = nn.Parameter(torch.zeros(1, inputs))
        self.raw_outputscale, self.raw_noise = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(1))
        self.constant = nn.Parameter(torch.zeros(()))

    def correlation(self, x: Tensor) -> Tensor:
        """`[points, examples]`, between the inducing points and `x`."""
        return (-((self.inducing_points[:, None] - x) / F.softplus(self.raw_lengthscale)).square().sum(2) / 2).exp()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        mean, root = self.variational_mean, self.variational_root.tril()
        scale, noise = F.softplus(self.raw_outputscale), F.softplus(self.raw_noise) + 1e-4
        own, across = self.correlation(torch.cat([self.inducing_points, x])).split([len(mean), len(x)], dim=1)
        # The plain Cholesky raises on weights that have diverged, where a run needs a loss that is not finite.
        factor, failed = torch.linalg.cholesky_ex(own + self.JITTER * torch.eye(len(mean), device=x.device))
        basis = torch.linalg.solve_triangular(factor, across, upper=False) * scale.sqrt()
        variance = scale + ((root.T @ basis).square() - basis.square()).sum(0)
        misfit = ((y - self.constant - mean @ basis).square() + variance).mean() / noise + noise.log() + LOG_TWO_PI
        divergence = root.square().sum() + mean.square().sum() - len(mean) - root.diag().square().log().sum()
        return (misfit + divergence / self.size).sum() / 2 * torch.where(failed == 0, 1.0, math.nan)


def gaussian_process() -> Task:
    """One input in five does not matter. The noise is large enough for the loss to stay positive."""
    rng, size, held = generator(11), 40_000, 4096
    x = rng.uniform(-2, 2, (size, 5))
    signal = 2 * np.sin(1.5 * x[:, 0]) * np.cos(x[:, 1]) + np.tanh(2 * x[:, 2]) + 0.3 * x[:, 1] * x[:, 3]
    model = partial(SparseGP, torch.from_numpy(x[held : held + 40]).float(), size - held)
    return on_rows(model, x, recorded(signal + 0.3 * rng.randn(size)), held=held, batch_size=128, steps=200)


def cox_loss(log_hazards: Tensor, durations: Tensor, events: Tensor) -> Tensor:
    """Minus Cox's (1972) log partial likelihood per event. Those at risk are the rest of the batch."""
    order = durations.argsort(descending=True, stable=True)
    log_hazards, events = log_hazards[order], events[order]
    return ((log_hazards.logcumsumexp(0) - log_hazards) * events).sum() / events.sum().clamp(min=1)


class DeepSurv(nn.Module):
    """Katzman et al. (2018), on batches as in Kvamme et al. (2019). A bias of the output would cancel in the loss."""

    def __init__(self, covariates: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for fan_in in (covariates, 48):
            self.layers.extend([linear := nn.Linear(fan_in, 48), nn.ReLU(), nn.BatchNorm1d(48), nn.Dropout(0.1)])
            nn.init.kaiming_normal_(linear.weight, nonlinearity="relu")
        self.head = nn.Linear(48, 1, bias=False)

    def forward(self, covariates: Tensor, durations: Tensor, events: Tensor) -> Tensor:
        return cox_loss(self.head(self.layers(covariates))[:, 0], durations, events)


def survival() -> Task:
    """Weibull lifetimes, whose hazard depends on measurements and on their interactions with some treatments."""
    rng, size = generator(12), 60_000
    measured, treated = rng.randn(size, 10), rng.rand(size, 4) < 0.4
    effects = np.concatenate([np.abs(measured @ rng.randn(10, 6)), treated * (measured @ rng.randn(10, 4))], axis=1)
    risk = effects @ (0.5 * rng.choice([-1, 1], 10) * rng.uniform(0.5, 1, 10)) + np.sin(2 * measured[:, 0])
    lifetimes = (rng.exponential(size=size) * np.exp(np.median(risk) - risk)) ** (1 / 4)
    followed = rng.uniform(0.5, 2.5, size)
    columns = np.concatenate([measured, treated], axis=1), np.minimum(lifetimes, followed), 1.0 * (lifetimes < followed)
    return on_rows(partial(DeepSurv, 14), *columns, held=4096, batch_size=256, steps=240, held_batch_size=256)

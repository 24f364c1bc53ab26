"""Families whose gradients are uneven: heavy-tailed, mostly tiny, far from the optimum, very noisy or exact."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.families import synthetic
from lhopt_env.tasks.families.drawing import VALIDATION, Blueprint, in_batches, in_one_batch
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
from lhopt_env.tasks.models import absolute_loss, classification_loss, mlp, own_loss, regression_loss
from lhopt_env.tasks.task import Task

_HORIZON = 6
_STREAM_MODELS: tuple[Any, ...] = (
    ((12, 48, 2), nn.ReLU, None, 8),
    ((12, 20, 20, 4), nn.GELU, None, 16),
    ((12, 24, 24, CLASSES), nn.ReLU, None, 16),
    ((12, 32, CLASSES), nn.ReLU, nn.BatchNorm1d, 16),
)


def _gaussian_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    means, log_scales = model(batch[0]).chunk(2, 1)
    log_scales = log_scales.clamp(-7, 7)
    return (((batch[1] - means) * (-log_scales).exp()).square() / 2 + log_scales).mean() + math.log(2 * math.pi) / 2


def heteroscedastic(rng: np.random.Generator) -> Task:
    """Regression of a mean and a log-scale, whose gradients grow as the model becomes sure."""
    inputs, means, others = table(rng, 16)
    # A typical scale below 0.25 would make the loss negative.
    scales = log_uniform(rng, 0.3, 0.6) * (others[:, :4] * rng.uniform(0.3, 1.2)).exp()
    data = (inputs, means[:, :4] * log_uniform(rng, 1, 10) + scales * normal(rng, ROWS, 4))
    return in_batches(Blueprint(mlp, ((16, 32, 24, 8),)), _gaussian_loss, data, 32)


def _deviance(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Half the Poisson deviance. `batch[2]` is the loss of a perfect fit."""
    log_rates = model(batch[0]).clamp(max=20)
    return (log_rates.exp() - batch[1] * log_rates - batch[2]).mean()


def counts(rng: np.random.Generator) -> Task:
    """Poisson regression with an exponential link, on counts that range from mostly zero to thousands."""
    inputs, targets, _ = table(rng, 16)
    rates = (targets[:, :4] * rng.uniform(0.7, 1.6) + rng.uniform(-1.5, 3)).exp()
    seen = torch.from_numpy(rng.poisson(rates.numpy())).float()
    model = Blueprint(mlp, (pick(rng, ((16, 32, 4), (16, 24, 16, 4))),))
    return in_batches(model, _deviance, (inputs, seen, seen - torch.xlogy(seen, seen)), 32)


def outliers(rng: np.random.Generator) -> Task:
    """Squared error on training targets with heavy-tailed noise, of infinite variance in some draws."""
    inputs, targets, _ = table(rng, 16)
    sizes = torch.from_numpy(rng.standard_t(rng.uniform(1.3, 3), (ROWS, 1))).float()
    # One outlier would be most of the validation loss.
    sizes[:VALIDATION] = 0
    data = (inputs, targets + sizes * noise(rng, targets, 0.1, 0.8))
    return in_batches(Blueprint(mlp, ((16, 32, CLASSES),)), regression_loss, data, 16)


def _binary_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])


def rare_positives(rng: np.random.Generator) -> Task:
    """Binary classifiers with 0.5 to 5% of positives, so that many batches have none."""
    inputs, targets, _ = table(rng, 16)
    scores = targets[:, int(rng.integers(CLASSES))]
    scores = scores + noise(rng, scores, 0.05, 0.4)
    labels = (scores > scores.quantile(1 - log_uniform(rng, 0.005, 0.05))).float()
    model = Blueprint(mlp, ((16, 24, 12, 1),))
    return in_batches(model, _binary_loss, (inputs, labels), 32, 4 * VALIDATION)


def distant(rng: np.random.Generator) -> Task:
    """Linear or shallow regression whose targets lie 10 to 300 from zero, so that the weights must travel far."""
    inputs, targets, _ = table(rng, 16)
    offset = log_uniform(rng, 10, 300)
    spread = offset * log_uniform(rng, 0.02, 0.4)
    targets = offset * (0.5 + uniform(rng, CLASSES)) + spread * (targets + noise(rng, targets, 0.03, 0.4))
    shapes = (((16, CLASSES), nn.ReLU), ((16, 24, CLASSES), nn.ReLU), ((16, 24, CLASSES), nn.Tanh))
    return in_batches(Blueprint(mlp, pick(rng, shapes)), regression_loss, (inputs, targets), 32)


def _weighted_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return (batch[2] * (model(batch[0]) - batch[1]).square()).mean()


def multitask(rng: np.random.Generator) -> Task:
    """Each batch is from one of four tasks, which share a trunk and whose losses differ by 3 to 100 times."""
    # A row holds a whole batch, so that shuffling does not mix the tasks.
    inputs, targets = (x.unflatten(0, (-1, 16)) for x in noisy_values(rng, 16, 0.03, 0.4))
    scales = log_uniform(rng, 3, 100) ** torch.linspace(-0.5, 0.5, 4)
    weights = torch.diag(scales).repeat_interleave(CLASSES // 4, 1)[torch.arange(len(inputs)) % 4, None]
    model = Blueprint(mlp, ((16, 32, 24, CLASSES),))
    return in_batches(model, _weighted_loss, (inputs, targets, weights), 1, VALIDATION // 16)


class _Controller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.effort = mlp((4, 16, 2), nn.Tanh), nn.Buffer(torch.zeros(()))
        self.drift, self.swing = nn.Buffer(torch.eye(4)), nn.Buffer(torch.zeros(4, 4))
        self.motors = nn.Buffer(torch.zeros(2, 4))

    def forward(self, state: Tensor, gusts: Tensor) -> Tensor:
        costs = []
        for gust in gusts.unbind(1):
            action = self.policy(state)
            state = state @ self.drift + state.sin() @ self.swing + action @ self.motors + gust
            costs.append(state.square().mean() + self.effort * action.square().mean())
        return torch.stack(costs).mean()


def control(rng: np.random.Generator) -> Task:
    """A controller is trained by backpropagation through six steps of an unstable discrete system."""
    weights = {
        "drift": torch.linalg.qr(normal(rng, 4, 4)).Q * rng.uniform(1, 1.4),
        "swing": normal(rng, 4, 4) * log_uniform(rng, 0.03, 0.3),
        "motors": normal(rng, 2, 4) * log_uniform(rng, 0.3, 1.5),
        "effort": torch.tensor(log_uniform(rng, 0.003, 0.3)),
    }
    starts = normal(rng, ROWS, 4) * log_uniform(rng, 0.5, 2)
    data = (starts, noise(rng, torch.empty(ROWS, _HORIZON, 4), 0.01, 0.2))
    return in_batches(Blueprint(_Controller, weights=weights), own_loss, data, 16, VALIDATION // 2)


def _reinforce(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Its value is the expected regret. Its gradient is the score-function estimate from one sampled action."""
    contexts, gumbels, rewards, regrets = batch
    log_chances = model(contexts).log_softmax(1)
    perturbed = log_chances.detach() + gumbels
    chosen = (perturbed >= perturbed.amax(1, keepdim=True)).float()
    surrogate = -(chosen * rewards * log_chances).sum(1).mean()
    return (log_chances.detach().exp() * regrets).sum(1).mean() + (surrogate - surrogate.detach())


def bandit(rng: np.random.Generator) -> Task:
    """REINFORCE on a contextual bandit with noisy rewards and a poor baseline. A policy can collapse early."""
    contexts, values, _ = table(rng, 16)
    rewards = values + noise(rng, values, 0.1, 1) - rng.uniform(-0.5, 1.5)
    gumbels = -(-uniform(rng, ROWS, CLASSES).clamp(min=1e-9).log()).log()
    data = (contexts, gumbels, rewards, values.amax(1, keepdim=True) - values)
    return in_batches(Blueprint(mlp, ((16, 32, CLASSES), nn.Tanh)), _reinforce, data, pick(rng, (16, 64)))


class _GaussianPolicy(nn.Module):
    """The loss has the value of the mean cost, and the gradient of the score-function estimate."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.mean, self.log_deviation = mlp(widths, nn.Tanh), nn.Parameter(torch.zeros(widths[-1]))

    def forward(self, contexts: Tensor, wanted: Tensor, draws: Tensor, luck: Tensor) -> Tensor:
        means, deviation = self.mean(contexts), self.log_deviation.clamp(min=-12).exp()
        actions = (means + deviation * draws).detach()
        costs = (actions.clamp(-2, 2) - wanted).abs().mean(1) + luck
        excess = costs - costs.mean()
        log_chances = (-((actions - means) / deviation).square() / 2 - deviation.log()).sum(1)
        surrogate = (excess / (excess.square().mean() + 1e-12).sqrt() * log_chances).mean()
        return costs.mean() + (surrogate - surrogate.detach())


def exploration(rng: np.random.Generator) -> Task:
    """REINFORCE with a learned amount of exploration. The loss always wants less, and learning stops without it."""
    widths = pick(rng, ((16, 24, CLASSES), (3, 24, 24, 1), (6, 24, 24, 2)))
    contexts, wanted, _ = table(rng, widths[0])
    if widths[-1] < CLASSES:
        wanted = (contexts @ normal(rng, widths[0], widths[-1])).tanh()
    # A part of the cost that no action changes. As the exploration dies out, it turns the gradient into noise.
    luck = uniform(rng, ROWS).square() * log_uniform(rng, 0.1, 1)
    data = (contexts, wanted * log_uniform(rng, 0.3, 1.5), normal(rng, ROWS, widths[-1]), luck)
    return in_batches(Blueprint(_GaussianPolicy, (widths,)), own_loss, data, 64)


def online(rng: np.random.Generator) -> Task:
    """Classifiers that learn from one, two or four examples at a time."""
    data = noisy_labels(rng, 16, 0.03, 0.4)
    return in_batches(Blueprint(mlp, ((16, 24, CLASSES),)), classification_loss, data, pick(rng, (1, 2, 4)))


def stream(rng: np.random.Generator) -> Task:
    """Small networks with so much data that even a long run sees little of it twice, and always has more to learn."""
    inputs, targets, _ = synthetic.table(variant(rng), 12, 8 * ROWS)
    targets = targets + noise(rng, targets, 0.01, 0.3)
    *layers, batch_size = pick(rng, _STREAM_MODELS)
    if (outputs := layers[0][-1]) == CLASSES:
        loss, targets = classification_loss, targets.argmax(1)
    else:
        loss, targets = regression_loss, targets[:, :outputs].contiguous()
    return in_batches(Blueprint(mlp, tuple(layers)), loss, (inputs, targets), batch_size)


_SCARCE_REGRESSORS: tuple[Any, ...] = (
    *(((16, 48, 2), regression_loss), ((6, 96, 1), regression_loss), ((10, 32, 32, 1), regression_loss)),
    ((12, 40, 40, 1), absolute_loss),
)


def scarce(rng: np.random.Generator) -> Task:
    """A few dozen to 2,000 examples. Clean ones can be learned by heart at no cost, and noisy ones cannot."""
    rows, batch_size = VALIDATION + round(log_uniform(rng, 64, 2000)), 32
    if rng.random() < 0.5:
        widths, loss = pick(rng, _SCARCE_REGRESSORS)
        inputs, targets, _ = table(rng, widths[0])
        inputs, targets = inputs[:rows], targets[:rows, : widths[-1]]
        if rng.random() < 0.5:
            # As in most real tables, a linear model explains the greater part.
            inputs = normal(rng, *inputs.shape)
            slopes = normal(rng, widths[0], widths[-1]) / widths[0] ** 0.5
            targets = inputs @ slopes + (inputs * 1.5).cos() @ slopes * log_uniform(rng, 0.2, 1)
        errors = noise(rng, targets, 0.15, 1.2)
        # On noisy held-out targets, overfitting would seem to cost little.
        errors[:VALIDATION] = 0
        data = (inputs, (targets + errors) * log_uniform(rng, 0.5, 3))
        return in_batches(Blueprint(mlp, (widths,)), loss, data, batch_size)
    widths = pick(rng, ((32, 48, CLASSES), (32, 32, 32, CLASSES)))
    if rng.random() < 0.5:
        # People's models often have a hundred weights for each example.
        widths, rows = (32, 64, 64, CLASSES), VALIDATION + round(log_uniform(rng, 48, 400))
    # Each class is a few clusters, so that no linear model will do.
    clusters = integers(rng, 3 * CLASSES, rows)
    inputs = normal(rng, 3 * CLASSES, 8)[clusters] + normal(rng, rows, 8) * log_uniform(rng, 0.3, 1.3)
    inputs = pick(rng, (torch.sigmoid, torch.tanh, torch.relu))(inputs @ normal(rng, 8, 32) / 4)
    inputs = inputs + noise(rng, inputs, 0.01, 0.2)
    model = Blueprint(mlp, (widths,))
    return in_batches(model, classification_loss, (inputs, clusters % CLASSES), batch_size)


def exact(rng: np.random.Generator) -> Task:
    """One whole batch of noiseless, ill-conditioned least squares, which one or two linear layers can solve."""
    spectrum = log_uniform(rng, 2, 100) ** -torch.linspace(0, 1, 16)
    inputs = normal(rng, 64 + 256, 16) * spectrum @ torch.linalg.qr(normal(rng, 16, 16)).Q
    targets = inputs @ normal(rng, 16, 6) * log_uniform(rng, 0.1, 3) + normal(rng, 6)
    model = Blueprint(mlp, (pick(rng, ((16, 6), (16, 12, 6))), nn.Identity))
    return in_one_batch(model, regression_loss, (inputs, targets), 64)


KINDS = (
    heteroscedastic,
    counts,
    outliers,
    rare_positives,
    distant,
    multitask,
    control,
    bandit,
    exploration,
    online,
    stream,
    scarce,
    exact,
)

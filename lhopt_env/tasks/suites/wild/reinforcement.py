"""Reinforcement learning, where the model makes its own data."""

import torch
from torch import Tensor, nn

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator
from lhopt_env.tasks.task import Task

HORIZON = 6


class Reinforce(nn.Module):
    """A Gaussian policy that brings point masses to rest at the origin, by Williams' (1992) policy gradient.

    The loss has the gradient of the usual surrogate, and the value of the mean cost, which is what a user watches.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.log_deviation = models.mlp([4, 32, 32, 2], nn.Tanh), nn.Parameter(torch.full((2,), -0.5))
        layers = [layer for layer in self.mean.modules() if isinstance(layer, nn.Linear)]
        for layer, gain in zip(layers, (2**0.5, 2**0.5, 0.01), strict=True):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)

    @torch.no_grad()
    def roll_out(self, state: Tensor) -> list[Tensor]:
        """The states, actions and costs, each `[horizon, episodes, ...]`. A state is a position and a velocity."""
        steps = []
        for _ in range(HORIZON):
            position, velocity = state.chunk(2, dim=1)
            action = self.mean(state) + self.log_deviation.exp() * torch.randn_like(velocity)
            velocity = velocity + action.clamp(-1, 1)
            steps.append((state, action, state := torch.cat([position + velocity, velocity], dim=1)))
        states, actions, reached = (torch.stack(part) for part in zip(*steps, strict=True))
        return [states, actions, reached.norm(dim=2)]

    def forward(self, starts: Tensor) -> Tensor:
        states, actions, costs = self.roll_out(starts)
        to_go = costs.flip(0).cumsum(0).flip(0)
        excess = (to_go - to_go.mean(1, keepdim=True)) / (to_go.std(1, keepdim=True) + 1e-8)
        log_chance = -((actions - self.mean(states)) / self.log_deviation.exp()).square() / 2 - self.log_deviation
        surrogate = (excess * log_chance.sum(2)).mean()
        return costs.mean() + surrogate - surrogate.detach()


def policy_gradient() -> Task:
    return on_rows(Reinforce, generator(9).uniform(-1, 1, (8192, 4)), held=1024, batch_size=32, steps=160)

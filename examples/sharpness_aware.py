"""Two backward passes a step: sharpness-aware minimisation (SAM, Foret et al. 2021)."""

import torch
from torch import nn

from lhopt_env import LHOpt

STEPS, RADIUS = 200, 0.05
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer, weights = LHOpt(model, STEPS), list(model.parameters())


def loss_on(x: torch.Tensor) -> torch.Tensor:
    return (model(x) - x.sin().sum(1, keepdim=True)).square().mean()


for x in torch.randn(STEPS, 32, 8):
    # The first pass finds the worst point nearby.
    loss_on(x).backward()
    with torch.no_grad():
        before = [weight.clone() for weight in weights]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            weight += RADIUS * weight.grad / (norm + 1e-12)
    optimizer.zero_grad()

    # The second gives the gradient there, which LHOpt applies to the weights as they were.
    loss_on(x).backward()
    with torch.no_grad():
        for weight, value in zip(weights, before, strict=True):
            weight.copy_(value)
    optimizer.step()
    optimizer.zero_grad()

final = loss_on(torch.randn(1024, 8)).item()
print(f"held-out loss {final:.3f}")

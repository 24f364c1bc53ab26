"""Debug mode names the module in which a NaN first appears."""

import torch
from torch import nn

from lhopt_env import InvalidGradientError, LHOpt


class SquareRoot(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sqrt()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), SquareRoot(), nn.Linear(32, 1))
optimizer = LHOpt(model, total_steps=200, debug=True)

loss = model(torch.randn(32, 8)).square().mean()
loss.backward()
try:
    optimizer.step(loss=loss)
except InvalidGradientError as error:
    print(error)

"""The statistics and the guard, for an optimiser that you keep. Afterwards: tensorboard --logdir runs"""

import torch
from torch import nn

from lhopt_env import Guard, Monitor

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
guard = Guard(model, optimizer)
monitor = Monitor(model, optimizer, "runs/monitor", every=50)

for step in range(1, 201):
    x = torch.randn(32, 8)
    if step == 120:
        x[0, 0] = torch.nan
    loss = nn.functional.mse_loss(model(x), x[:, :1].sin() + x[:, 1:2])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

monitor.remove()
print(f"loss {loss.item():.4f}, noise scale e^{monitor.latest()['log-noise-scale/all']:.1f} batches")
print(guard.skips[-1])

"""LHOpt with Accelerate."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env.integrations.accelerate import use_lhopt

torch.manual_seed(0)
accelerator = Accelerator(log_with="tensorboard", project_dir="runs")
accelerator.init_trackers("accelerate")
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
model, loader = accelerator.prepare(model, DataLoader(torch.randn(1024, 8), batch_size=32, shuffle=True))
optimizer = use_lhopt(accelerator, model, loader, epochs=4)

for _ in range(4):
    for x in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(x), x[:, :1].sin() + x[:, 1:2])
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

accelerator.end_training()
print(f"loss {loss.item():.4f}")

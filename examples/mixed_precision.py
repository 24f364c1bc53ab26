"""LHOpt in float16 with a GradScaler. For bfloat16, change the dtype and leave the scaler out."""

import torch
from torch import nn

from lhopt_env import LHOpt

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = LHOpt(model, total_steps=200)
scaler = torch.amp.GradScaler(device)

while not optimizer.finished:
    x = torch.randn(32, 8, device=device)
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(model(x), x[:, :1].sin() + x[:, 1:2])
    scaler.scale(loss).backward()
    scaler.step(optimizer, loss=loss)
    scaler.update()
    optimizer.zero_grad()

print(f"loss {loss.item():.4f}, with {optimizer.skipped_steps} steps lost to overflow")

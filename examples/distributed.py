"""LHOpt on several ranks: torchrun --nproc-per-node 2 examples/distributed.py ddp|fsdp|tp

Run it again, with any number of ranks or in another of the three ways, and it resumes from its checkpoint.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lhopt_env import LHOpt

STEPS, CHECKPOINT_AT, CHECKPOINT = 80, 50, Path("checkpoint")


def train(how: str) -> float:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif how == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer, first = LHOpt(model, total_steps=STEPS), 1

    if (CHECKPOINT / ".metadata").exists():
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=CHECKPOINT)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        first = CHECKPOINT_AT + 1

    for step in range(first, STEPS + 1):
        x = torch.randn(48, 8, generator=torch.Generator().manual_seed(step))
        x = x if how == "tp" else x[dist.get_rank() :: dist.get_world_size()]
        # Under no_sync, LHOpt averages the gradients itself when it needs them.
        with model.no_sync() if how == "ddp" and step != CHECKPOINT_AT else nullcontext():
            loss = nn.functional.mse_loss(model(x), x[:, :1].sin() + x[:, 1:2])
            loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
        if step == CHECKPOINT_AT:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=CHECKPOINT)
    return loss.item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()}: loss {train(sys.argv[1]):.4f}")
    dist.destroy_process_group()

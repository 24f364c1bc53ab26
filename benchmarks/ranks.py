"""Each rank's work and state at 1, 2 and 4 ranks, under DDP and FSDP2: `python -m benchmarks.ranks`.

The work is counted and not timed, so CPU processes tell what accelerators would have to do.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

from lhopt_env import LHOpt
from lhopt_env.tasks.models import TransformerLM, next_token_loss

RANKS, BUDGET, STEPS = (1, 2, 4), 10_000, 12
# The vocabulary, the length, the width, the depth and the heads: 4M weights.
SIZE = (256, 16, 256, 5, 4)


class Cost(NamedTuple):
    flops: float
    """Of the matrix products in an average call of `step`."""
    state: float
    """Bytes after the last step, over those of AdamW for the whole model."""


def measure(layout: str, rule: str, size: tuple[int, int, int, int, int] = SIZE, steps: int = STEPS) -> Cost:
    """This rank's cost. All ranks of the process group must call."""
    torch.manual_seed(0)
    model: Any = TransformerLM(*size)
    adamw = 2 * sum(weight.numel() * weight.element_size() for weight in model.parameters())
    if layout == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, flops = LHOpt(model, BUDGET, rule=rule), 0
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        next_token_loss(model, [torch.randint(size[0], (2, size[1] + 1))]).backward()
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        optimizer.zero_grad()
        flops += counter.get_total_flops()
    return Cost(flops / steps, sum(t.nbytes for state in optimizer.state.values() for t in state.values()) / adamw)


def _rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    # The loss does not write to the model's output.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    rows = []
    for ranks in (count for count in RANKS if rank < count):
        dist.init_process_group("gloo", (folder / str(ranks)).as_uri(), world_size=ranks, rank=rank)
        for rule in ("shampoo", "muon"):
            for layout in ("DDP", "FSDP2"):
                costs: list[Any] = [None] * ranks
                dist.all_gather_object(costs, tuple(measure(layout, rule)))
                work = ", ".join(f"{flops / 1e9:.2f}" for flops, _ in costs)
                rows.append((f"`{rule}`", layout, ranks, work, f"{max(state for _, state in costs):.3f}"))
        dist.destroy_process_group()
    if rank == 0:
        headers = ("Rule", "Layout", "Ranks", "GFLOP a step, on each rank", "Largest state over AdamW's")
        print(tabulate(sorted(rows), headers, "github", disable_numparse=True))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder),), max(RANKS))


if __name__ == "__main__":
    main()

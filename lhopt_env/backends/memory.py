"""Whether a population fits in memory, and keeping the memory that it has."""

import psutil
import torch
from torch import nn

# Weights, gradients, three buffers of state, the accumulator and two temporaries.
COPIES_PER_MEMBER = 8


def check_fits(members: int, model: nn.Module, device: torch.device) -> None:
    weights = sum(parameter.numel() for parameter in model.parameters())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    each = 4 * COPIES_PER_MEMBER * weights
    if members * each > free:
        raise MemoryError(
            f"{members:,} members of {weights:,} weights need at least {members * each / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB is free. At most {free // each:,} members would fit."
        )


def keep_heap() -> None:
    """Freeing one large block makes glibc keep blocks up to that size, instead of faulting them in at every step."""
    torch.empty(30_000_000, dtype=torch.uint8)

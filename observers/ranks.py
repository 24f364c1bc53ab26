"""The processes of one training run, and the few collectives that keep them in step."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Every method is a collective: all ranks must call it, and all get the same result."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self.size = dist.get_world_size(group)

    def sum(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64, device=self._device).contiguous()
        dist.all_reduce(total, group=self._group)
        return total.cpu().numpy()

    def first(self, values: np.ndarray) -> np.ndarray:
        """The first rank's values."""
        shared = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.broadcast(shared, group=self._group, group_src=0)
        return shared.cpu().numpy()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It is pickled, so this is for rare events."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def average(self, tensors: Iterable[Tensor | None]) -> None:
        """Replaces each tensor by its mean over the ranks."""
        # Dividing first keeps a sum of large values finite.
        pairs = [(tensor, tensor.div_(self.size).contiguous()) for tensor in tensors if tensor is not None]
        transfers = [dist.all_reduce(dense, group=self._group, async_op=True) for _, dense in pairs]
        for transfer, (tensor, dense) in zip(transfers, pairs, strict=True):
            transfer.wait()
            tensor.copy_(dense)

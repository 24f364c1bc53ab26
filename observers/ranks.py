"""The processes of one training run, and the few collectives that keep them in step."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Every method is a collective: all ranks must call it, and all get the same result."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        # The host's numbers stay there if the back end allows. That waits for no device, and needs no float64 on one.
        self._carrier = torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else device

    def add(self, tensor: Tensor) -> Tensor:
        """Replaces it by its sum over the ranks."""
        dist.all_reduce(tensor, group=self._group)
        return tensor

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self.add(torch.tensor(values, dtype=torch.float64, device=self._carrier).contiguous()).cpu().numpy()

    def first(self, values: np.ndarray) -> np.ndarray:
        """The first rank's values."""
        shared = torch.tensor(values, dtype=torch.float64, device=self._carrier)
        dist.broadcast(shared, group=self._group, group_src=0)
        return shared.cpu().numpy()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It is pickled, so this is for rare events and small values."""
        values: list[Any] = [None] * self.size
        # NCCL sends objects through the current device, which need not be this rank's.
        with torch.accelerator.device_index(self._carrier.index):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def average(self, tensors: Iterable[Tensor | None]) -> None:
        """Replaces each tensor by its mean over the ranks."""
        # Dividing first keeps a sum of large values finite.
        shares = [tensor.div_(self.size) for tensor in tensors if tensor is not None]
        pairs = [(tensor, tensor.contiguous()) for tensor in shares if not tensor.is_sparse]
        transfers = [dist.all_reduce(dense, group=self._group, async_op=True) for _, dense in pairs]
        for transfer, (tensor, dense) in zip(transfers, pairs, strict=True):
            transfer.wait()
            tensor.copy_(dense)
        # NCCL does not reduce sparse tensors.
        for tensor in (tensor for tensor in shares if tensor.is_sparse):
            tensor.copy_(reduce(torch.add, self.gather(tensor.cpu())).coalesce().to(tensor.device))

    def share(self, by_owner: Mapping[int, Sequence[Tensor]]) -> None:
        """Gives the tensors under each rank's number that rank's values, in one broadcast for each."""
        transfers = []
        for owner, tensors in by_owner.items():
            flat, parts = _packed(tensors, tensors[0], filled=owner == self.rank)
            transfers.append((dist.broadcast(flat, group=self._group, group_src=owner, async_op=True), tensors, parts))
        for transfer, tensors, parts in transfers:
            transfer.wait()
            torch._foreach_copy_(list(tensors), parts)

    def exchange(self, sent: Sequence[tuple[int, Tensor]], received: Sequence[tuple[int, Tensor]]) -> None:
        """Sends tensors to the ranks beside them, and fills others from theirs, in order and in one all-to-all."""
        like, counts = (sent or received)[0][1], np.zeros((2, self.size), dtype=int)
        for count, pairs in zip(counts, (received, sent), strict=True):
            for rank, tensor in pairs:
                count[rank] += tensor.numel()
        targets, sources = ([t for _, t in sorted(pairs, key=lambda pair: pair[0])] for pairs in (received, sent))
        flat, parts = _packed(targets, like, filled=False)
        dist.all_to_all_single(
            flat, _packed(sources, like, filled=True)[0], counts[0].tolist(), counts[1].tolist(), self._group
        )
        if targets:
            torch._foreach_copy_(targets, parts)


def _packed(tensors: Sequence[Tensor], like: Tensor, filled: bool) -> tuple[Tensor, list[Tensor]]:
    """A flat tensor with room for all, and the view of it for each."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = like.new_empty(sum(sizes))
    parts = [part.view(tensor.shape) for tensor, part in zip(tensors, flat.split(sizes) if sizes else (), strict=True)]
    if filled and parts:
        torch._foreach_copy_(parts, list(tensors))
    return flat, parts

"""Tensors that are split over ranks, as FSDP2 and tensor parallelism make them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.ranks import Ranks


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`. Importing that class takes a second, which a single process is spared."""
    return hasattr(tensor, "device_mesh")


class Shard:
    """How one parameter is laid out over the ranks. Its gradient and its state are kept in the same layout."""

    def __init__(self, parameter: Any) -> None:
        self.mesh, self._placements = parameter.device_mesh, parameter.placements
        self._shape, self._stride, self.dtype = parameter.shape, parameter.stride(), parameter.dtype
        self.pieces = math.prod(self.mesh.size(d) for d, how in enumerate(self._placements) if not how.is_replicate())

    @torch.no_grad()
    def own(self, tensor: Any) -> Tensor:
        """This rank's piece of a whole tensor or of a `DTensor`. A partial sum is added up first."""
        if not is_sharded(tensor):
            from torch.distributed.tensor import distribute_tensor

            tensor = distribute_tensor(tensor, self.mesh, self._placements, src_data_rank=None)
        elif tensor.placements != self._placements:
            tensor = tensor.redistribute(self.mesh, self._placements)
        return tensor.to_local().detach()

    def joined(self, piece: Tensor) -> Any:
        """The `DTensor` of which `piece` is this rank's part. Nothing is sent."""
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(piece, self.mesh, self._placements, shape=self._shape, stride=self._stride)

    def whole(self, piece: Tensor) -> Tensor:
        return self.joined(piece).full_tensor()


class Shards:
    """Adds up what each rank measured on its pieces. A tensor that several ranks hold counts once."""

    def __init__(self, shards: Sequence[Shard | None], ranks: Ranks) -> None:
        self.ranks = ranks
        self.dtype = reduce(torch.promote_types, (shard.dtype for shard in shards if shard), torch.float32)
        self.shares = np.array([(shard.pieces if shard else 1) / ranks.size for shard in shards])

    def add_up(self, values: np.ndarray, indices: Sequence[int]) -> np.ndarray:
        """`[tensors, sums]` of the pieces to the same of the whole tensors, in one all-reduce."""
        return self.ranks.sum(values * self.shares[list(indices), None])

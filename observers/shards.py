"""Tensors that are split over ranks, as FSDP2 and tensor parallelism make them."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lhopt_env.observers.ranks import Ranks


def is_sharded(tensor: Tensor | None) -> bool:
    """Whether it is a `DTensor`. Importing that class takes a second, which a single process is spared."""
    return hasattr(tensor, "device_mesh")


class Shard:
    """How one parameter is laid out over the ranks. Its gradient and its momentum are kept in the same layout."""

    def __init__(self, parameter: Any) -> None:
        self.mesh, self._placements = parameter.device_mesh, parameter.placements
        self.shape, self._stride, self.dtype = parameter.shape, parameter.stride(), parameter.dtype
        self._splits = [axis for axis, how in enumerate(self._placements) if not how.is_replicate()]
        self.pieces = math.prod(self.mesh.size(axis) for axis in self._splits)
        self.layout = (self.mesh, self._placements, self.shape)
        self._of_state: dict[tuple[int, ...], Shard] = {}

    @cached_property
    def place(self) -> tuple[range, ...]:
        """The stretch of each axis that this rank holds, as a distributed checkpoint would note it."""
        (chunk,) = self.joined(torch.empty(0, device="meta")).__create_chunk_list__()
        return tuple(range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))

    @property
    def peers(self) -> list[int]:
        """The ranks that together with this one hold each weight once."""
        own = self.mesh.get_coordinate()
        return (
            self.mesh.mesh[tuple(slice(None) if a in self._splits else i for a, i in enumerate(own))].flatten().tolist()
        )

    def of_state(self, shape: tuple[int, ...]) -> "Shard":
        """For state of another shape, `[1, length, ...]`. The same ranks split it evenly along its length."""
        from torch.distributed.tensor import Shard as Split

        if shape not in self._of_state:
            self._of_state[shape] = other = copy.copy(self)
            vars(other).pop("place", None)
            other._placements = tuple(how if how.is_replicate() else Split(1) for how in self._placements)
            other.shape, other._stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
        return self._of_state[shape]

    def every(self, stride: int, pieces: Tensor) -> Tensor:
        """Every `stride`-th value of whole tensors, split as by `of_state`, from `[tensors, this rank's values]`.

        These are the values that one process would take, wherever they lie. All ranks must call.
        """
        flat = torch.arange(0, self.shape.numel(), stride, device=pieces.device)
        index, inside = torch.zeros_like(flat), torch.ones_like(flat, dtype=torch.bool)
        for axis, own in enumerate(self.place):
            along = flat // self.shape[axis + 1 :].numel() % self.shape[axis] - own.start
            index, inside = index * len(own) + along, inside & (along >= 0) & (along < len(own))
        found = (
            pieces[:, index * inside].where(inside, 0) if pieces.numel() else pieces.new_zeros(len(pieces), len(flat))
        )
        for axis in self._splits:
            dist.all_reduce(found, group=self.mesh.get_group(axis))
        own = self.of_state((1, len(flat))).place[1]
        return found[:, own.start : own.stop]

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

        # A `DTensor` around an empty view with an offset cannot be copied.
        piece = piece if piece.numel() else piece.new_empty(piece.shape)
        return DTensor.from_local(piece, self.mesh, self._placements, shape=self.shape, stride=self._stride)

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

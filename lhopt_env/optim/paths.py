"""Keeps a sketch of where each tensor stood as the window began, and of how it moved in the window before."""

from collections.abc import Sequence

import numpy as np
import torch

from lhopt_env.devices import read, upload
from lhopt_env.observers.moves import move_products
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.params import Param


class PathState(State):
    marked: np.ndarray = entry("params")
    """How many of "start" and "move" in a parameter's state mean something. They fill with its first two decisions."""
    samples: np.ndarray = entry()
    """The weight of all samples in the sampler's sums."""


class Paths:
    def __init__(self, params: Sequence[Param], members: int, wanted: bool, shards: Shards | None) -> None:
        self._members, self.wanted, self._shards = members, wanted, shards
        self.state = PathState(members, params=len(params))
        for param in params:
            param.has_path = wanted

    def measure(self, buckets: Sequence[Bucket]) -> np.ndarray:
        """`[members, params, 5]` of `move_products`, in one transfer to the host and one all-reduce."""
        marked = self.state.marked
        found = np.zeros((*marked.shape, 5))
        if buckets:
            rows = []
            for bucket in buckets:
                now = bucket.sketch(bucket.weights())
                rows.append(
                    bucket.dot_products(move_products, [now, now - bucket.state["start"], bucket.state["move"]])
                )
            order = [index for bucket in buckets for index in bucket.indices]
            scales = np.array([param.sketch_scale for bucket in buckets for param in bucket.params])
            products = np.concatenate(read(rows)).reshape(len(order), self._members, 5) * scales[:, None, None]
            if self._shards is not None:
                products[:, 0] = self._shards.add_up(products[:, 0], order)
            found[:, order] = np.nan_to_num(products, posinf=0, neginf=0).transpose(1, 0, 2)
        return found * (marked[..., None] >= (0, 1, 2, 2, 1))

    def next_window(self, buckets: Sequence[Bucket], members: np.ndarray) -> None:
        for bucket in buckets if self.wanted else ():
            start, move, now = bucket.state["start"], bucket.state["move"], bucket.sketch(bucket.weights())
            if members.all():
                torch.sub(now, start, out=move)
                start.copy_(now)
            else:
                chosen = upload(members, now.device)[:, None]
                move.copy_(torch.where(chosen, now - start, move))
                start.copy_(torch.where(chosen, now, start))
            marked = self.state.marked[:, bucket.indices]
            self.state.marked[:, bucket.indices] = np.minimum(marked + members[:, None], 2)

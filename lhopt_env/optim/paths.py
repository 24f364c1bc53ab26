"""Keeps a sketch of where each tensor stood as the window began, and of how it moved in the window before."""

from collections.abc import Sequence

import numpy as np

from lhopt_env.devices import read
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.buckets import Bucket, chosen_members
from lhopt_env.optim.params import Param

# The marks that each product needs.
_NEEDED = np.array([0, 1, 2, 2, 1])[:, None, None]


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
        """`[5, members, params]` of `move_products`, in one transfer to the host and one all-reduce."""
        marked = self.state.marked
        found = np.zeros((5, *marked.shape))
        if buckets:
            order = [index for bucket in buckets for index in bucket.indices]
            scales = np.array([param.sketch_scale for bucket in buckets for param in bucket.params])
            products = np.concatenate(read([bucket.measure_move() for bucket in buckets]))
            products = products.reshape(len(order), self._members, 5) * scales[:, None, None]
            if self._shards is not None:
                products[:, 0] = self._shards.add_up(products[:, 0], order)
            found[..., order] = np.where(np.isfinite(products), products, 0).T
        return found * (marked >= _NEEDED)

    def next_window(self, buckets: Sequence[Bucket], members: np.ndarray) -> None:
        if self.wanted and buckets:
            chosen, marked = chosen_members(members, buckets[0].params[0].weight), self.state.marked
            for bucket in buckets:
                bucket.begin_move(chosen)
            order = [index for bucket in buckets for index in bucket.indices]
            marked[:, order] = np.minimum(marked + members[:, None], 2)[:, order]

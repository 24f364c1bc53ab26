"""The traced passes that a population keeps."""

import dataclasses
from collections.abc import Callable, Hashable

from torch import Tensor

Graph = Callable[..., list[Tensor]]
"""A pass of all members. It takes the weights, the buffers and the batch's tensors, flat."""

MOST_ARCHITECTURES = 128


@dataclasses.dataclass
class Graphs:
    """An architecture's passes by kind of batch. `None` marks a kind that could not be traced."""

    by_batch: dict[Hashable, Graph | None] = dataclasses.field(default_factory=dict)
    refusal: str = ""
    """Why its members have to run one by one, once that is known."""


class GraphCache:
    """Keeps the graphs of the architectures that were used last, from episode to episode."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Graphs] = {}

    def get(self, key: Hashable) -> Graphs:
        graphs = self._kept[key] = self._kept.pop(key, Graphs())
        if len(self._kept) > MOST_ARCHITECTURES:
            del self._kept[next(iter(self._kept))]
        return graphs

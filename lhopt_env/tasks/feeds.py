"""Endless, seeded streams of training batches, one per member."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lhopt_env.devices import upload
from lhopt_env.tasks.examples import Examples, as_examples
from lhopt_env.tasks.randomness import Purpose, Randomness, stream


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    batch = pytree.tree_map_only(Tensor, lambda leaf: upload(leaf, device), batch)
    return pytree.tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


def no_batches(which: str, batches: Iterable[Any]) -> ValueError:
    if isinstance(batches, Iterator):
        return ValueError(
            f"Task.{which} is a one-shot iterator ({type(batches).__name__}) and has run dry. "
            "Pass something that can be iterated again and again, such as a DataLoader or a list."
        )
    return ValueError(
        f"Task.{which} is empty: it gave no batch. Check the data set, and that drop_last leaves a whole batch."
    )


def is_plain(batch: Any) -> bool:
    """Whether it is a list of tensors, as most are. Flattening one takes as long as a small stack's pass."""
    return type(batch) is list and all(type(leaf) is Tensor for leaf in batch)


def signature(batch: Any) -> tuple[Any, ...]:
    """Equal for batches that can be stacked, and that one captured graph can serve."""
    leaves, structure = (batch, list) if is_plain(batch) else pytree.tree_flatten(batch)
    return (structure, *map(_leaf_signature, leaves))


def _leaf_signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return (leaf.shape, leaf.dtype) if leaf.layout == torch.strided and not leaf.is_nested else object()
    # Any other object may hold tensors or change, so it equals nothing.
    return repr(leaf) if type(leaf) in (type(None), bool, int, float, str) else object()


class Unstacked(list[Any]):
    """One batch per member, where their shapes differ. An idle member has `None`."""


def stack_batches(batches: list[Any]) -> Any:
    """One batch per member as `[members, ...]`, where they are alike. A member that has `None` gets filler."""
    filler = next((batch for batch in batches if batch is not None), None)
    filled, shape = [filler if batch is None else batch for batch in batches], signature(filler)
    if any(signature(batch) != shape for batch in filled):
        return Unstacked(batches)
    return pytree.tree_map(lambda *leaves: torch.stack(leaves) if torch.is_tensor(leaves[0]) else leaves[0], *filled)


class IndexFeed:
    """Draws rows of `Examples` by index."""

    def __init__(self, examples: Examples, members: int, device: torch.device) -> None:
        if len(examples) == 0:
            raise no_batches("train", examples)
        self._examples = examples
        self._tensors = [tensor.to(device) for tensor in examples.tensors]
        self._end = min(examples.size, len(examples) * examples.batch_size)
        self._order = np.tile(np.arange(examples.size), (members, 1))
        self._position = np.zeros(members, dtype=np.int64)
        self._streams: dict[int, np.random.Generator] = {}
        self.new_epoch = np.zeros(members, dtype=bool)

    def start(self, member: int, seed: int) -> None:
        self._streams[member] = stream(seed, Purpose.BATCHES)
        self._position[member] = self._end

    def _rewind(self, member: int) -> None:
        self._position[member] = 0
        if self._examples.shuffle:
            self._order[member] = self._streams[member].permutation(self._examples.size)

    def _take(self, rows: np.ndarray) -> list[Tensor]:
        index = upload(rows.reshape(-1), self._tensors[0].device)
        if rows.ndim == 1:
            return [tensor.index_select(0, index) for tensor in self._tensors]
        return [tensor.index_select(0, index).unflatten(0, rows.shape) for tensor in self._tensors]

    def draw(self, member: int = 0) -> Any:
        self.new_epoch[member] = spent = self._position[member] >= self._end
        if spent:
            self._rewind(member)
        start = self._position[member]
        self._position[member] = stop = start + self._examples.batch_size
        return self._take(self._order[member, start:stop])

    def draw_all(self, active: np.ndarray) -> Any:
        """The next batch of each active member, stacked as `[members, ...]`. Idle members get filler."""
        spent = self._position >= self._end
        sizes = np.minimum(self._examples.batch_size, self._end - np.where(spent, 0, self._position))[active]
        if sizes.min() != sizes.max():
            return Unstacked(self.draw(member) if wanted else None for member, wanted in enumerate(active))
        self.new_epoch = active & spent
        for member in np.flatnonzero(self.new_epoch).tolist():
            self._rewind(member)
        starts = np.arange(len(active)) * self._examples.size + np.where(active, self._position, 0)
        self._position += active * sizes[0]
        return self._take(self._order.take(starts[:, None] + np.arange(sizes[0])))


class IterableFeed:
    """Draws from any iterable, under each member's own random state."""

    def __init__(self, batches: Iterable[Any], members: int, device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._iterators: dict[int, Iterator[Any]] = {}
        self._randomness: dict[int, Randomness] = {}
        self.new_epoch = np.zeros(members, dtype=bool)

    def start(self, member: int, seed: int) -> None:
        self._iterators[member] = iter(())
        self._randomness[member] = Randomness(seed, Purpose.BATCHES, self._device, self._batches)

    def draw(self, member: int = 0) -> Any:
        spent = object()
        # A list holds finished batches, so reading it draws no random number.
        with nullcontext() if type(self._batches) in (list, tuple) else self._randomness[member]:
            batch = next(self._iterators[member], spent)
            self.new_epoch[member] = batch is spent
            if batch is spent:
                self._iterators[member] = iter(self._batches)
                batch = next(self._iterators[member], spent)
        if batch is spent:
            raise no_batches("train", self._batches)
        return to_device(batch, self._device)

    def draw_all(self, active: np.ndarray) -> Any:
        """The next batch of each active member, stacked as `[members, ...]`. Idle members get filler."""
        return stack_batches([self.draw(member) if wanted else None for member, wanted in enumerate(active)])


def make_feed(batches: Iterable[Any], members: int, device: torch.device) -> IndexFeed | IterableFeed:
    examples = as_examples(batches)
    return IterableFeed(batches, members, device) if examples is None else IndexFeed(examples, members, device)

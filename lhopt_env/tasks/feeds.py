"""Endless, seeded streams of training batches, one per member."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from lhopt_env.devices import upload
from lhopt_env.observers.inputs import fingerprints
from lhopt_env.tasks.copying import Memo, copy_only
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
        self._order = np.zeros((members, examples.size), dtype=np.int64)
        self._position = np.zeros(members, dtype=np.int64)
        self._streams: dict[int, np.random.Generator] = {}
        self.new_epoch = np.zeros(members, dtype=bool)

    def start(self, member: int, seed: int) -> None:
        self._streams[member] = stream(seed, Purpose.BATCHES)
        self._position[member] = self._end

    def __deepcopy__(self, memo: Memo) -> Self:
        return copy_only(self, memo, "_order", "_position", "_streams", "new_epoch")

    def copy_member(self, source: int, target: int) -> None:
        self._order[target], self._position[target] = self._order[source], self._position[source]
        self._streams[target] = copy.deepcopy(self._streams[source])

    def _rewind(self, member: int) -> None:
        self._position[member], self._order[member] = 0, np.arange(self._examples.size)
        if self._examples.shuffle:
            self._streams[member].shuffle(self._order[member])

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


class _Reader:
    """One member's place in an iterable. No iterator can be copied, so a copy reads its epoch again up to there."""

    def __init__(self, batches: Iterable[Any], seed: int, device: torch.device) -> None:
        self._batches = batches
        # A list holds finished batches, so reading it draws no random number.
        self._listed = type(batches) in (list, tuple)
        self._randomness: Any = nullcontext() if self._listed else Randomness(seed, Purpose.BATCHES, device, batches)
        self._iterator: Iterator[Any] | None = iter(())
        self._epoch_randomness, self._taken, self._first = self._randomness, 0, None

    def __deepcopy__(self, memo: Memo) -> Self:
        if isinstance(self._batches, Iterator):
            raise ValueError(
                f"Task.train is an iterator ({type(self._batches).__name__}), which cannot be read again, so its run "
                "cannot be copied. Pass something like a DataLoader or a list."
            )
        twin = copy_only(self, memo, "_randomness")
        twin._iterator = None if self._taken else iter(())
        return twin

    def _mark(self, batch: Any) -> Any:
        return None if self._listed else fingerprints(batch).tolist()

    def _catch_up(self) -> Iterator[Any]:
        with copy.deepcopy(self._epoch_randomness):
            iterator = iter(self._batches)
            first = self._mark(next(iterator, None))
            deque(islice(iterator, self._taken - 1), maxlen=0)
        if first != self._first:
            warnings.warn(
                "Task.train gave other batches when it was read again, so this branch may not be exact. "
                "It should draw from the global generators or its DataLoader's, and keep no state between epochs.",
                stacklevel=2,
            )
        return iterator

    def read(self) -> tuple[Any, bool]:
        """The next batch, and whether it begins an epoch."""
        if self._iterator is None:
            self._iterator = self._catch_up()
        with self._randomness:
            batch = next(self._iterator, StopIteration)
        if new_epoch := batch is StopIteration:
            self._epoch_randomness, self._taken = copy.deepcopy(self._randomness), 0
            with self._randomness:
                self._iterator = iter(self._batches)
                batch = next(self._iterator, StopIteration)
            if batch is StopIteration:
                raise no_batches("train", self._batches)
            self._first = self._mark(batch)
        self._taken += 1
        return batch, new_epoch


class IterableFeed:
    """Draws from any iterable, under each member's own random state."""

    def __init__(self, batches: Iterable[Any], members: int, device: torch.device) -> None:
        if isinstance(batches, DataLoader) and batches.persistent_workers:
            # Such a loader has one iterator for all its readers, and seeds its workers only once.
            vars(batches := copy.copy(batches))["persistent_workers"] = False
        self._batches, self._device = batches, device
        self._readers: dict[int, _Reader] = {}
        self.new_epoch = np.zeros(members, dtype=bool)

    def __deepcopy__(self, memo: Memo) -> Self:
        return copy_only(self, memo, "_readers", "new_epoch")

    def start(self, member: int, seed: int) -> None:
        self._readers[member] = _Reader(self._batches, seed, self._device)

    def copy_member(self, source: int, target: int) -> None:
        self._readers[target] = copy.deepcopy(self._readers[source])

    def draw(self, member: int = 0) -> Any:
        batch, self.new_epoch[member] = self._readers[member].read()
        return to_device(batch, self._device)

    def draw_all(self, active: np.ndarray) -> Any:
        """The next batch of each active member, stacked as `[members, ...]`. Idle members get filler."""
        return stack_batches([self.draw(member) if wanted else None for member, wanted in enumerate(active)])


def make_feed(batches: Iterable[Any], members: int, device: torch.device) -> IndexFeed | IterableFeed:
    examples = as_examples(batches)
    return IterableFeed(batches, members, device) if examples is None else IndexFeed(examples, members, device)

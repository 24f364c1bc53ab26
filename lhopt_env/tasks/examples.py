"""A data set held in tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset, default_collate


@dataclass(frozen=True, eq=False)
class Examples:
    """Batches of rows from `tensors`, each `[examples, ...]`. A run draws them by indexing, for all members at once."""

    tensors: tuple[Tensor, ...]
    batch_size: int
    shuffle: bool = True
    drop_last: bool = True

    @property
    def size(self) -> int:
        return len(self.tensors[0])

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        order = torch.randperm(self.size) if self.shuffle else None
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            rows = slice(start, start + self.batch_size)
            yield [tensor[rows if order is None else order[rows]] for tensor in self.tensors]


def held_out(*tensors: Tensor, batch_size: int = 1024) -> Examples:
    """A validation set: every example once, in order."""
    return Examples(tensors, batch_size, shuffle=False, drop_last=False)


def as_examples(batches: Iterable[Any]) -> Examples | None:
    """The same data as `Examples`, if `batches` does no more than pick rows from tensors."""
    if isinstance(batches, Examples):
        return batches
    if type(batches) is not DataLoader or type(batches.dataset) is not TensorDataset:
        return None
    batcher = batches.batch_sampler
    if batches.collate_fn is not default_collate or type(batcher) is not BatchSampler:
        return None
    sampler = batcher.sampler
    if type(sampler) is not SequentialSampler and (type(sampler) is not RandomSampler or sampler.replacement):
        return None
    if len(sampler) != len(batches.dataset):
        return None
    return Examples(batches.dataset.tensors, batcher.batch_size, type(sampler) is RandomSampler, batcher.drop_last)

"""A model's weights and buffers, and how other values get into it and out again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lhopt_env.attach.interrupts import Uninterrupted
from lhopt_env.attach.modes import in_mode
from lhopt_env.observers.shards import Shard, is_sharded
from lhopt_env.optim.average import STATISTICS, Average
from lhopt_env.optim.invalid.buffers import buffer_places, is_persistent, is_plain, same_values
from lhopt_env.optim.params import Param, own_values, plain_path


class Entry(NamedTuple):
    """A parameter or a buffer."""

    values: Tensor
    """Those that this rank stores, not copied."""
    param: Param | None = None
    """If it is in the optimiser."""
    parameter: Tensor | None = None
    buffer: tuple[nn.Module, str] | None = None

    @property
    def persistent(self) -> bool:
        return self.buffer is None or is_persistent(*self.buffer)

    def is_of(self, parameters: set[Tensor]) -> bool:
        """Whether it is one of them, or a buffer beside one."""
        return not parameters.isdisjoint(self.buffer[0].parameters(False) if self.buffer else [self.parameter])


class ModelWeights:
    def __init__(self, model: nn.Module | None) -> None:
        self.set_model(model)
        self.displaced: dict[str, Tensor] = {}
        """The run's own values, while the model holds others."""

    def set_model(self, model: nn.Module | None) -> None:
        self.model = model
        self._statistics = {key: place for key, place in buffer_places(model).items() if place[1] in STATISTICS}

    def follow(self, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self.parameters, self.params = parameters, params

    def own(self) -> list[Tensor]:
        """The values of the optimiser's parameters."""
        return [own_values(each, param.shard) for each, param in zip(self.parameters, self.params, strict=True)]

    def statistics(self) -> dict[str, Tensor]:
        return {key: found for key, place in self._statistics.items() if (found := getattr(*place, None)) is not None}

    def _buffers(self) -> dict[str, Entry]:
        places = {key: (getattr(*place), place) for key, place in buffer_places(self.model).items()}
        return {key: Entry(found.detach(), buffer=place) for key, (found, place) in places.items() if is_plain(found)}

    def entries(self) -> dict[str, Entry]:
        """All that the model's output rests on, by path, but for quantised weights."""
        named = self.model.named_parameters() if self.model is not None else ()
        paths = {each: f"parameter {index}" for index, each in enumerate(self.parameters)}
        paths |= {each: plain_path(path) for path, each in named}
        params, entries = dict(zip(self.parameters, self.params, strict=True)), self._buffers()
        for each, path in paths.items():
            param = params.get(each)
            values = own_values(each, param.shard if param else Shard(each) if is_sharded(each) else None)
            if is_plain(values) and values.element_size() > 1:
                entries[path] = Entry(values.detach(), param, each)
        return entries

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """For reading and writing. In evaluation mode a model may have folded some of its weights into others."""
        self._reshard()
        with in_mode(self.model, True), torch.no_grad():
            yield
        torch.clear_autocast_cache()

    def _reshard(self) -> None:
        """After an evaluation FSDP keeps the weights that it gathered, and would use them again."""
        if self.model is not None and any(param.shard for param in self.params):
            from torch.distributed.fsdp import FSDPModule

            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    @contextmanager
    def holding(self, average: Average | None, with_latest: bool = True) -> Iterator[None]:
        """All buffers are restored on leaving, so that batch norm can be calibrated inside."""
        with self.at_rest():
            entries = self.entries()
            averaged = {self.params[index] for index in average.indices} if average else set()
            before = _copies(
                entries, [path for path, entry in entries.items() if entry.buffer or entry.param in averaged]
            )
        with self._until_leaving(before):
            if average is not None:
                with self.at_rest():
                    average.write(self.own(), self.statistics(), with_latest)
            yield

    @contextmanager
    def trying(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Inside, the model holds these values of its `entries`."""
        with self.at_rest():
            entries = self.entries()
            before = _copies(entries, differing(entries, values))
        with self._until_leaving(before):
            with self.at_rest():
                put(entries, values)
            yield

    @contextmanager
    def _until_leaving(self, before: dict[str, Tensor]) -> Iterator[None]:
        outer, self.displaced = self.displaced, before | self.displaced
        try:
            yield
        finally:
            self.displaced = outer
            with Uninterrupted(), self.at_rest():
                put(self.entries(), before)


def _copies(entries: Mapping[str, Entry], keys: Iterable[str]) -> dict[str, Tensor]:
    return {key: entries[key].values.clone() for key in keys}


def differing(entries: Mapping[str, Entry], values: Mapping[str, Tensor]) -> list[str]:
    return [key for key, value in values.items() if key in entries and not same_values(entries[key].values, value)]


def put(entries: Mapping[str, Entry], values: Mapping[str, Any]) -> None:
    for key in differing(entries, values):
        entry, value = entries[key], values[key]
        now = entry.values
        if now.shape == value.shape and now.layout == torch.strided and not now.is_inference():
            now.copy_(value)
        # A cache that has grown may have its length noted elsewhere.
        elif entry.buffer is not None and (entry.persistent or now.shape == value.shape):
            setattr(*entry.buffer, value.to(now, copy=True))

"""Resuming from a checkpoint that was saved inside `averaged()`, whose model holds other weights than the run had."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.attach.weights import Entry, ModelWeights, put
from lhopt_env.observers.hooks import HookOwner


def _whole(entry: Entry, values: Tensor) -> Tensor:
    return entry.param.shard.whole(values) if entry.param and entry.param.shard else values


def _fingerprint(entry: Entry) -> float:
    return _whole(entry, entry.values).cpu().double().abs().sum().item()


def save_displaced(weights: ModelWeights) -> dict[str, tuple[Tensor, float]]:
    """The run's own values by path, each with a mark of those that stand in its place. All shards' ranks must call."""
    if not weights.displaced:
        return {}
    with weights.at_rest():
        entries = weights.entries()
        return {
            path: (_whole(entries[path], values), _fingerprint(entries[path]))
            for path, values in weights.displaced.items()
            if path in entries and values.layout == torch.strided
        }


class Displaced(HookOwner):
    """Puts the run's own values back wherever the model holds the saved averages: now, or once it has loaded them."""

    def __init__(self, weights: ModelWeights, saved: Mapping[str, Any], then: Callable[[], None]) -> None:
        super().__init__()
        self._weights, self._saved, self._then = weights, saved, then
        self._put_back()
        if weights.model is not None:
            self.hook_module(weights.model, nn.Module.register_load_state_dict_post_hook, self._put_back)

    def _put_back(self, *_: Any) -> None:
        with self._weights.at_rest():
            entries = self._weights.entries()
            for path, (values, mark) in self._saved.items():
                if (entry := entries.get(path)) and math.isclose(_fingerprint(entry), mark, rel_tol=1e-9):
                    shard = entry.param and entry.param.shard
                    put(entries, {path: shard.own(values) if shard else values})
        self._then()

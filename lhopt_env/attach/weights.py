"""Copies of a model's weights, the average and the best ones, and how they get into the model and out again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.optim.invalid.buffers import LARGEST_KEPT_BUFFER
from lhopt_env.optim.params import Param, own_values


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources))


class WeightCopies:
    """A parameter's copies are in its state, under "average" and "best". Those of the model's buffers are here."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._places = {
            f"{path}.{name}": (module, name)
            for path, module in (model.named_modules() if model is not None else ())
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= LARGEST_KEPT_BUFFER and name not in module._non_persistent_buffers_set
        }
        self._statistics = [key for key, (_, name) in self._places.items() if name in ("running_mean", "running_var")]
        self.buffers: dict[str, dict[str, Tensor]] = {"average": {}, "best": {}}
        self.swapped = False
        """Whether the model holds the average."""

    def follow(self, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._pairs = list(zip(parameters, params, strict=True))
        self._unsaved = [pair for pair in self._pairs if "best" not in pair[1].state]

    def _buffer(self, key: str) -> Tensor:
        return getattr(*self._places[key])

    def _held(self, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """The model's tensors that have a copy of this name, and the copies."""
        pairs = [(own_values(each, p.shard), p.state[name]) for each, p in self._pairs if name in p.state]
        pairs += [(self._buffer(key), copy) for key, copy in self.buffers[name].items()]
        return [own for own, _ in pairs], [copy for _, copy in pairs]

    def _changed(self) -> None:
        """Drops what was made from the earlier weights."""
        torch.clear_autocast_cache()
        if self._model is not None and any(param.shard for _, param in self._pairs):
            from torch.distributed.fsdp import FSDPModule

            for module in self._model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def average_statistics(self, share: float) -> None:
        """Batch norm's running statistics are averaged as the weights are."""
        if self._statistics and share:
            averages, now = self.buffers["average"], [self._buffer(key).float() for key in self._statistics]
            if not averages or averages[self._statistics[0]].device != now[0].device:
                averages |= {
                    k: averages.get(k, new).to(new, copy=True) for k, new in zip(self._statistics, now, strict=True)
                }
            torch._foreach_lerp_([averages[key] for key in self._statistics], now, share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """All buffers are restored too, so that batch norm can be calibrated inside."""
        targets, averages = self._held("average")
        touched = [*targets, *(self._buffer(key) for key in self._places if key not in self.buffers["average"])]
        before = [tensor.detach().clone() for tensor in touched]
        self.swapped = True
        try:
            _copy(targets, averages)
            self._changed()
            yield
        finally:
            self.swapped = False
            _copy(touched, before)
            self._changed()

    def keep_best(self) -> None:
        """The model's present weights. A frozen parameter gets no copy until it has a gradient."""
        self._keep([pair for pair in self._pairs if pair[0].requires_grad or pair[1].state])
        self.buffers["best"] = {key: self._buffer(key).detach().clone() for key in self._places}

    def before_step(self) -> None:
        """In a run that has best weights."""
        if thawed := [pair for pair in self._unsaved if pair[0].grad is not None]:
            self._keep(thawed)

    def _keep(self, pairs: Sequence[tuple[Tensor, Param]]) -> None:
        for parameter, param in pairs:
            values = own_values(parameter, param.shard).detach()
            param.state["best"] = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        self._unsaved = [pair for pair in self._unsaved if "best" not in pair[1].state]

    def go_back(self) -> None:
        """Puts the best weights in the model, and in the average."""
        _copy(*self._held("best"))
        weights, averages = self._held("average")
        _copy(averages, weights)
        self._changed()

    def saved_buffers(self) -> dict[str, Any]:
        return {name: {key: copy.tolist() for key, copy in kept.items()} for name, kept in self.buffers.items()}

    def buffers_from(self, saved: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
        """What `saved_buffers` gave. An optimiser without the model has no use for them."""

        def made(name: str, key: str) -> Tensor:
            buffer = self._buffer(key)
            dtype = torch.float32 if name == "average" else buffer.dtype
            return torch.tensor(saved[name][key], dtype=dtype, device=buffer.device).reshape(buffer.shape)

        return {name: {key: made(name, key) for key in saved[name] if key in self._places} for name in self.buffers}

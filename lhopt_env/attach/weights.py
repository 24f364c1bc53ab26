"""A model's weights and buffers, and how the averaged and the best ones get into it and out again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.optim.average import STATISTICS, Average, assign, holding
from lhopt_env.optim.invalid.buffers import kept_buffers
from lhopt_env.optim.params import Param, own_values


class ModelWeights:
    """A parameter's best values are in its state, under "best". Those of the buffers are here."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model, self._places = model, kept_buffers(model)
        self._statistics = {key: place for key, place in self._places.items() if place[1] in STATISTICS}
        self.best_buffers: dict[str, Tensor] = {}

    def follow(self, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._pairs = list(zip(parameters, params, strict=True))
        self._unsaved = [pair for pair in self._pairs if "best" not in pair[1].state]

    def _weights(self) -> list[Tensor]:
        return [own_values(parameter, param.shard) for parameter, param in self._pairs]

    def _buffers(self) -> dict[str, Tensor]:
        return {key: getattr(*place) for key, place in self._places.items()}

    def statistics(self) -> dict[str, Tensor]:
        return {key: getattr(*place) for key, place in self._statistics.items()}

    def _reshard(self) -> None:
        """After an evaluation FSDP keeps the weights that it gathered, and would use them again."""
        if self._model is not None and any(param.shard for _, param in self._pairs):
            from torch.distributed.fsdp import FSDPModule

            for module in self._model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    @contextmanager
    def holding(self, average: Average | None) -> Iterator[None]:
        """All buffers are restored on leaving, so that batch norm can be calibrated inside."""
        buffers = self._buffers()
        with holding(average.pairs(self._weights(), buffers) if average else [], also=buffers.values()):
            self._reshard()
            try:
                yield
            finally:
                self._reshard()

    def take(self, average: Average) -> None:
        """Puts the average in the model for good."""
        weights, buffers = self._weights(), self._buffers()
        assign(average.pairs(weights, buffers))
        average.restart_from(weights, buffers)
        self._reshard()

    def keep_best(self) -> None:
        """The model's present weights. A frozen parameter gets no copy until it has a gradient."""
        self._keep([pair for pair in self._pairs if pair[0].requires_grad or pair[1].state])
        self.best_buffers = {key: buffer.detach().clone() for key, buffer in self._buffers().items()}

    def keep_thawed(self) -> None:
        """Before each step of a run that has best weights."""
        if thawed := [pair for pair in self._unsaved if pair[0].grad is not None]:
            self._keep(thawed)

    def _keep(self, pairs: Sequence[tuple[Tensor, Param]]) -> None:
        for parameter, param in pairs:
            values = own_values(parameter, param.shard).detach()
            param.state["best"] = values.to(_precise(values), copy=True)
        self._unsaved = [pair for pair in self._unsaved if "best" not in pair[1].state]

    def go_back(self, average: Average) -> None:
        """Puts the best weights in the model, and in the average."""
        weights, buffers = self._weights(), self._buffers()
        assign([(own, p.state["best"]) for own, (_, p) in zip(weights, self._pairs, strict=True) if "best" in p.state])
        assign([(buffers[key], best) for key, best in self.best_buffers.items()])
        average.restart_from(weights, buffers)
        self._reshard()

    def buffers_from(self, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        """From lists, without rounding to 16 bits. An optimiser that was not given the model has no use for them."""
        return {
            key: torch.tensor(saved[key], dtype=_precise(buffer), device=buffer.device).reshape(buffer.shape)
            for key, buffer in self._buffers().items()
            if key in saved
        }


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype

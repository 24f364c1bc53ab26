"""What is needed to drop an invalid step without a trace."""

import torch
from torch import Tensor, nn

# Running statistics are far smaller than this. Larger buffers are masks and tables, which are not worth a copy a step.
LARGEST_KEPT_BUFFER = 2**16


class InvalidGradientError(RuntimeError):
    """More steps in a row had a gradient that was not finite than `max_consecutive_invalid` allows."""


class BufferKeeper:
    """Keeps a model's buffers as they were after the last valid step, since a bad forward pass poisons batch norm."""

    def __init__(self, model: nn.Module | None) -> None:
        self._places = [
            (module, name)
            for module in (model.modules() if model is not None else ())
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= LARGEST_KEPT_BUFFER and name not in module._non_persistent_buffers_set
        ]
        self._kept: list[Tensor] = []
        self.keep()

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def keep(self) -> None:
        self._kept = [buffer.detach().clone() for buffer in self._buffers()]

    def restore(self) -> None:
        with torch.no_grad():
            for buffer, kept in zip(self._buffers(), self._kept, strict=True):
                if buffer.shape == kept.shape:
                    buffer.copy_(kept)

"""What is needed to drop an invalid step without a trace."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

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
        self._hooks: list[RemovableHandle] = []
        self.begin()

    def begin(self) -> None:
        """Keeps the buffers as they are, or as the model loads them before the next valid step."""
        self.keep()
        modules = dict.fromkeys(module for module, _ in self._places)
        self._hooks = [module.register_load_state_dict_post_hook(self._loaded) for module in modules]

    def _loaded(self, loaded: nn.Module, keys: Any) -> None:
        for index, (module, name) in enumerate(self._places):
            if module is loaded:
                self._kept[index] = getattr(module, name).detach().clone()

    def keep(self) -> None:
        self.remove()
        self._kept = [getattr(module, name).detach().clone() for module, name in self._places]

    def restore(self) -> None:
        with torch.no_grad():
            for (module, name), kept in zip(self._places, self._kept, strict=True):
                if getattr(module, name).shape == kept.shape and not kept.is_meta:
                    getattr(module, name).copy_(kept)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

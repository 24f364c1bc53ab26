"""Undoes what an invalid step's forward pass did to a model's buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.observers.hooks import HookOwner
from lhopt_env.optim.params import plain_path

# Running statistics are far smaller than this. Larger buffers are masks and tables, which are not worth a copy a step.
LARGEST_KEPT_BUFFER = 2**16


def kept_buffers(model: nn.Module | None) -> dict[str, tuple[nn.Module, str]]:
    """The module and the name of each buffer that training may change, by its path."""
    return {
        f"{plain_path(path)}.{name}": (module, name)
        for path, module in (model.named_modules() if model is not None else ())
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= LARGEST_KEPT_BUFFER and name not in module._non_persistent_buffers_set
    }


class BufferKeeper(HookOwner):
    """Keeps a model's buffers as they were after the last valid step, since a bad forward pass poisons batch norm."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self._places = list(kept_buffers(model).values())
        self._kept: list[Tensor] = []
        self.begin()

    def begin(self) -> None:
        """Keeps the buffers as they are, or as the model loads them before the next valid step."""
        self.keep()
        for module in dict.fromkeys(module for module, _ in self._places):
            self.hook(module.register_load_state_dict_post_hook, self._loaded)

    def _loaded(self, loaded: nn.Module, keys: Any) -> None:
        for index, (module, name) in enumerate(self._places):
            if module is loaded:
                self._kept[index] = getattr(module, name).detach().clone()

    def keep(self) -> None:
        if self._places:
            self.remove()
            buffers = [getattr(module, name) for module, name in self._places]
            with torch.no_grad():
                if list(map(_kind, buffers)) == list(map(_kind, self._kept)):
                    torch._foreach_copy_(self._kept, buffers)
                else:
                    self._kept = [buffer.clone() for buffer in buffers]

    def restore(self) -> None:
        with torch.no_grad():
            for (module, name), kept in zip(self._places, self._kept, strict=True):
                if getattr(module, name).shape == kept.shape and not kept.is_meta:
                    getattr(module, name).copy_(kept)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device

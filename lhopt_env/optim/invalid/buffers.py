"""Undoes what an invalid step's forward pass did to a model's buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.devices import copy_each
from lhopt_env.observers.hooks import HookOwner
from lhopt_env.optim.params import plain_path

# A larger buffer that its first step leaves unchanged is a mask or a table, and is not worth a copy at every step.
LARGE_BUFFER = 2**16

Place = tuple[nn.Module, str]


def buffer_places(model: nn.Module | None) -> dict[str, Place]:
    """The module and the name of each buffer, by its path. One may be `None` for now."""
    return {
        f"{plain_path(path)}.{name}": (module, name)
        for path, module in (model.named_modules() if model is not None else ())
        for name, _ in module._buffers.items()
    }


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def is_plain(tensor: Any) -> bool:
    """Whether it has values that can be copied, unlike a lazy, an offloaded or a quantised one."""
    return (
        tensor is not None
        and _has_values(tensor)
        and not (tensor.is_quantized or hasattr(tensor, "__tensor_flatten__"))
    )


def same_values(now: Tensor, kept: Tensor) -> bool:
    if now.shape != kept.shape or now.layout != torch.strided:
        return False
    return torch.equal(now, kept.to(now))


class BufferKeeper(HookOwner):
    """Keeps a model's buffers as they were after the last valid step, since a bad forward pass poisons batch norm."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self._model = model
        self._kept: dict[Place, Tensor] = {}
        self.begin()

    def begin(self) -> None:
        """Keeps the buffers as they are, or as the model loads them before the next valid step."""
        self.remove()
        self._constant: set[Place] = set()
        self._find()
        self.copy()
        for module in dict.fromkeys(module for module, _ in self._places):
            self.hook_module(module, nn.Module.register_load_state_dict_post_hook, self._loaded)

    def _find(self) -> None:
        self._registers = [module._buffers for module in self._model.modules()] if self._model is not None else []
        self._count = self._count_buffers()
        places = buffer_places(self._model).values()
        self._places = [place for place in places if is_persistent(*place) and place not in self._constant]

    def _count_buffers(self) -> int:
        return sum(map(len, self._registers))

    def _loaded(self, loaded: nn.Module, keys: Any) -> None:
        for place, buffer in self._present().items():
            if place[0] is loaded:
                self._kept[place] = buffer.detach().clone()

    def _present(self) -> dict[Place, Tensor]:
        return {place: buffer for place in self._places if (buffer := getattr(*place, None)) is not None}

    def keep(self) -> None:
        if self._hooked:
            self.remove()
            large = {place: buffer for place, buffer in self._present().items() if buffer.numel() > LARGE_BUFFER}
            self._constant = {place for place, buffer in large.items() if not self._has_changed(place, buffer)}
            self._find()
        elif self._count_buffers() != self._count:
            # Pruning and parametrisations add and remove them.
            self._find()
        if self._places or self._kept:
            self.copy()

    def _has_changed(self, place: Place, buffer: Tensor) -> bool:
        kept = self._kept.get(place)
        return kept is not None and buffer.layout == torch.strided and not same_values(buffer, kept)

    def copy(self) -> None:
        present, kept = self._present(), self._kept
        buffers, copies = list(present.values()), list(kept.values())
        if list(present) == list(kept) and list(map(_kind, buffers)) == list(map(_kind, copies)):
            copy_each(copies, buffers)
        else:
            self._kept = {place: buffer.detach().clone() for place, buffer in present.items() if _has_values(buffer)}

    @torch.no_grad()
    def restore(self) -> None:
        for place, buffer in self._present().items():
            if place in self._kept and buffer.shape == self._kept[place].shape:
                buffer.copy_(self._kept[place])


def _has_values(buffer: Tensor) -> bool:
    return not (nn.parameter.is_lazy(buffer) or buffer.is_meta)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device

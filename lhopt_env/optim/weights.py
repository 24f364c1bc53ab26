"""The link between a model's parameters and the real, local, full-precision tensors that are optimised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lhopt_env.optim.slots import Slot, own_values, real_gradient

HALVES = (torch.bfloat16, torch.float16)


class Weights:
    """Call `gradients` before a step and `write` after it.

    A 16-bit parameter is optimised in a float32 copy, since most updates are smaller than its rounding.
    """

    def __init__(self, parameters: Sequence[Tensor], slots: Sequence[Slot]) -> None:
        self._parameters = parameters
        self._indirect: list[tuple[int, Slot]] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        for index, (parameter, slot) in enumerate(zip(parameters, slots, strict=True)):
            slot.weight = own_values(parameter, slot.shard)
            if slot.weight is not parameter or parameter.dtype in HALVES:
                self._indirect.append((index, slot))

    def gradients(self) -> list[Tensor | None]:
        gradients = [real_gradient(parameter) for parameter in self._parameters]
        for index, slot in self._indirect:
            gradient = gradients[index]
            # Anew at each step, since moving or copying a model leaves a view behind.
            slot.weight = stored = own_values(self._parameters[index], slot.shard).detach()
            if gradient is not None and slot.shard is not None:
                gradients[index] = gradient = slot.shard.own(gradient)
            if stored.dtype in HALVES and (gradient is not None or "master" in slot.state):
                master = slot.state["master"] if "master" in slot.state else stored.float()
                # A weight that the user has loaded or clamped since the last step is taken as it is.
                torch.where(master.to(stored.dtype) == stored, master, stored, out=master)
                slot.weight = slot.state["master"] = master
                gradients[index] = None if gradient is None else gradient.float()
                self._copied.append((stored, master))
        return gradients

    def write(self) -> None:
        while self._copied:
            stored, master = self._copied.pop()
            stored.copy_(master)

"""The link between a model's parameters and the real, local, full-precision tensors that are optimised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lhopt_env.optim.params import Param, own_values, real_gradient

HALVES = (torch.bfloat16, torch.float16)


class MasterWeights:
    """Call `gradients` before a step and `write` after it.

    A 16-bit parameter is optimised in a float32 copy, since most updates are smaller than its rounding.
    """

    def __init__(self, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._parameters = parameters
        self._indirect: list[tuple[int, Param]] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        for index, (parameter, param) in enumerate(zip(parameters, params, strict=True)):
            param.weight = own_values(parameter, param.shard)
            if param.weight is not parameter or parameter.dtype in HALVES:
                self._indirect.append((index, param))

    def gradients(self) -> list[Tensor | None]:
        gradients = [real_gradient(parameter) for parameter in self._parameters]
        for index, param in self._indirect:
            gradient = gradients[index]
            # Anew at each step, since moving or copying a model leaves a view behind.
            param.weight = stored = own_values(self._parameters[index], param.shard).detach()
            if gradient is not None and param.shard is not None:
                gradients[index] = gradient = param.shard.own(gradient)
            if stored.dtype in HALVES and (gradient is not None or "master" in param.state):
                master = param.state["master"] if "master" in param.state else stored.float()
                # A weight that the user has loaded or clamped since the last step is taken as it is.
                torch.where(master.to(stored.dtype) == stored, master, stored, out=master)
                param.weight = param.state["master"] = master
                gradients[index] = None if gradient is None else gradient.float()
                self._copied.append((stored, master))
        return gradients

    def write(self) -> None:
        while self._copied:
            stored, master = self._copied.pop()
            stored.copy_(master)

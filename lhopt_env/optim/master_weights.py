"""The link between a model's parameters and the real, local, full-precision tensors that are optimised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lhopt_env.devices import copy_each
from lhopt_env.optim.flat_state import FlatState
from lhopt_env.optim.layout import in_buckets
from lhopt_env.optim.params import Param, own_values, real_gradient

HALVES = (torch.bfloat16, torch.float16)


class MasterWeights:
    """Call `gradients` before a step and `write` after it.

    A 16-bit parameter is optimised in a float32 copy, since most updates are smaller than its rounding. The copies of
    one shape are stacked, so that the number of tensor operations does not grow with the depth.
    """

    def __init__(self, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._parameters, self._params = parameters, params
        self._stored: dict[int, Tensor] = {}
        """The 16-bit weights of this step."""
        self._kinds: dict[int, Any] = {}
        self._stacks: list[tuple[list[int], FlatState]] = []
        self._link()

    def _link(self) -> None:
        """Again whenever the model has been cast."""
        self._dtypes, self._indirect = [parameter.dtype for parameter in self._parameters], list[int]()
        for index, (parameter, param) in enumerate(zip(self._parameters, self._params, strict=True)):
            param.weight = own_values(parameter, param.shard)
            if param.weight is not parameter or parameter.dtype in HALVES:
                self._indirect.append(index)
            if param.weight.dtype not in HALVES:
                param.state.pop("master", None)

    def __getstate__(self) -> dict[str, Any]:
        # A copy stacks them again, since a pickle does not keep views.
        return vars(self) | {"_kinds": {}, "_stacks": []}

    def gradients(self) -> list[Tensor | None]:
        if [parameter.dtype for parameter in self._parameters] != self._dtypes:
            self._link()
        gradients = [real_gradient(parameter) for parameter in self._parameters]
        for index in self._indirect:
            param, gradient = self._params[index], gradients[index]
            # Anew at each step, since moving or copying a model leaves a view behind.
            param.weight = own_values(self._parameters[index], param.shard)
            if gradient is not None and param.shard is not None:
                gradients[index] = param.shard.own(gradient)
            if param.weight.dtype in HALVES and (gradient is not None or "master" in param.state):
                self._stored[index] = param.weight
        if self._stored:
            self._widen(gradients)
        return gradients

    @torch.no_grad()
    def _widen(self, gradients: list[Any]) -> None:
        kinds = {index: (stored.shape, stored.dtype, stored.device) for index, stored in self._stored.items()}
        if kinds != self._kinds or not all(stack.is_in_use() for _, stack in self._stacks):
            self._kinds = kinds
            self._stacks = [(indices, self._stack(indices)) for indices in in_buckets(self._params, kinds)]
        for indices, stack in self._stacks:
            masters, stored = stack.tensors["master"], torch.stack([self._stored[index] for index in indices])
            # A weight that the user has loaded or clamped since the last step is taken as it is.
            torch.where(masters.to(stored.dtype) == stored, masters, stored, out=masters)
            if dense := [index for index in indices if gradients[index] is not None and not gradients[index].is_sparse]:
                for index, wide in zip(dense, torch.stack([gradients[i] for i in dense]).float().unbind(), strict=True):
                    gradients[index] = wide
            for index in indices:
                self._params[index].weight = self._params[index].state["master"]
                if gradients[index] is not None and gradients[index].is_sparse:
                    gradients[index] = gradients[index].float()

    def _stack(self, indices: list[int]) -> FlatState:
        params = [self._params[index] for index in indices]
        stack = FlatState([param.state for param in params])
        stack.add(
            "master", torch.stack([param.weight for param in params]).float(), [param.weight.shape for param in params]
        )
        return stack

    def write(self) -> None:
        if self._stored:
            stored, self._stored = self._stored, {}
            copy_each(list(stored.values()), [self._params[index].weight for index in stored])

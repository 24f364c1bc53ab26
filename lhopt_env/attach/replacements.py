"""Notices parameters that were resized, replaced or added after the optimiser was made, and would not train."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.params import Param


class Replacements:
    """Walking the model is too slow for every step, so that is left to decisions and to a sign of change."""

    def __init__(self, model: nn.Module | None, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._model, self._parameters, self._params = model, parameters, params
        self._shapes, self._most_missing = [parameter.shape for parameter in parameters], -1
        # Between its forward and backward passes, FSDP puts parameters of its own in the model.
        self._sharded, self._announced = any(map(is_sharded, parameters)), set[str]()

    def at_step(self) -> None:
        if (shapes := [parameter.shape for parameter in self._parameters]) != self._shapes:
            index = next(index for index, shape in enumerate(shapes) if shape != self._shapes[index])
            raise ValueError(
                f"{next(iter(self._params[index].names), f'Parameter {index}')} was resized from "
                f"{tuple(self._shapes[index])} to {tuple(shapes[index])} after this LHOpt was made. Resize it first."
            )
        # A parameter that has left the model is one more without a gradient.
        if (missing := [parameter.grad is None for parameter in self._parameters].count(True)) > self._most_missing:
            self.check_model()
            self._most_missing = missing

    def check_model(self) -> None:
        if self._model is None or self._sharded:
            return
        own, present = set(self._parameters), dict(self._model.named_parameters())
        new = [name for name, parameter in present.items() if parameter.requires_grad and parameter not in own]
        inside, names = set(present.values()), ", ".join(new[:6]) + (f" and {len(new) - 6} more" * (len(new) > 6))
        pairs = zip(self._parameters, self._params, strict=True)
        gone = {param.names[0] for each, param in pairs if param.names and each not in inside}
        advice = "Make LHOpt after the change, or pass them to add_param_group."
        if any(is_sharded(present[name]) for name in new):
            advice = "Shard the model first."
        if new and gone - self._announced:
            raise ValueError(
                f"Parameters were replaced after this LHOpt was made, so {names} would not train. {advice}"
            )
        if set(new) - self._announced:
            warnings.warn(f"LHOpt does not train {names}, which joined the model later. {advice}", stacklevel=2)
        self._announced |= {*new, *gone}

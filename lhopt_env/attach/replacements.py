"""Notices parameters that were resized, replaced or added after the optimiser was made, and would not train."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.params import Param

NAMED = 6


def _parameters_under(module: nn.Module, name: str) -> dict[str, Tensor]:
    # A subclass's own __getattr__ may not work yet while it is being built.
    part = module._modules.get(name, module._parameters.get(name))
    if isinstance(part, nn.Module):
        return dict(part.named_parameters(name))
    return {name: part} if isinstance(part, nn.Parameter) else {}


class Replacements:
    """Walking the model is too slow for every step, so that is left to decisions and to a sign of change."""

    def __init__(self, model: nn.Module | None, parameters: Sequence[Tensor], params: Sequence[Param]) -> None:
        self._model, self._parameters, self._params, self._own = model, parameters, params, set(parameters)
        self._in_model = self._own & set(model.parameters() if model is not None else ())
        self._shapes, self._most_missing = [parameter.shape for parameter in parameters], -1
        # Between its forward and backward passes, FSDP puts parameters of its own in the model.
        self._sharded, self._announced = any(map(is_sharded, parameters)), set[str]()
        self._displaced: dict[tuple[nn.Module, str], set[Tensor]] = {}
        if model is None and not self._sharded:
            _WITHOUT_MODEL.add(self)

    def see_assignment(self, module: nn.Module, name: str, before: set[Tensor]) -> None:
        if ours := before & self._own:
            self._displaced[module, name], self._most_missing = ours, -1

    def at_step(self) -> None:
        # A parameter that has left the model is one more without a gradient.
        missing = [parameter.grad is None for parameter in self._parameters].count(True)
        if missing > self._most_missing or [parameter.shape for parameter in self._parameters] != self._shapes:
            self.check()
            self._most_missing = missing

    def check(self) -> None:
        for index, (parameter, shape) in enumerate(zip(self._parameters, self._shapes, strict=True)):
            if parameter.shape != shape:
                raise ValueError(
                    f"{next(iter(self._params[index].names), f'Parameter {index}')} was resized from {tuple(shape)} to "
                    f"{tuple(parameter.shape)} after this LHOpt was made. Resize it first."
                )
        if self._model is not None and not self._sharded:
            present = dict(self._model.named_parameters())
            self._compare(present, self._in_model)
            self._in_model &= set(present.values())
        for place, before in self._displaced.items():
            self._compare(_parameters_under(*place), before)
        self._displaced = {}

    def _compare(self, present: Mapping[str, Tensor], before: set[Tensor]) -> None:
        new = [name for name, parameter in present.items() if parameter.requires_grad and parameter not in self._own]
        if set(new) <= self._announced:
            return
        names = ", ".join(new[:NAMED]) + (f" and {len(new) - NAMED} more" if len(new) > NAMED else "")
        advice = "Make LHOpt after the change, or pass them to add_param_group."
        if any(is_sharded(present[name]) for name in new):
            advice = "Shard the model first."
        if not before.issubset(present.values()):
            raise ValueError(f"Parameters were replaced after this LHOpt was made: {names} would not train. {advice}")
        warnings.warn(f"LHOpt does not train {names}, which joined the model later. {advice}", stacklevel=2)
        self._announced.update(new)


_WITHOUT_MODEL: weakref.WeakSet[Replacements] = weakref.WeakSet()


def _before_assignment(module: nn.Module, name: str, new: Any) -> None:
    """A parameter does not know its module, but torch reports each assignment to one."""
    if _WITHOUT_MODEL and (before := set(_parameters_under(module, name).values())):
        for replacements in _WITHOUT_MODEL:
            replacements.see_assignment(module, name, before)


register_module_module_registration_hook(_before_assignment)
register_module_parameter_registration_hook(_before_assignment)

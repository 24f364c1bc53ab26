"""Attaching to an optimiser that the user keeps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.optim.params import Param, make_param, model_params


def bare_optimizer(owner: str, model: Any, optimizer: Any) -> torch.optim.Optimizer:
    """Checks the two arguments, and takes the optimiser out of Accelerate's or Lightning's wrapper."""
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"{owner} takes an nn.Module and a torch.optim.Optimizer, not a {type(model).__name__} and a "
            f"{type(optimizer).__name__}."
        )
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if isinstance(optimizer, LHOpt):
        raise TypeError(f"LHOpt needs no {owner}: it skips invalid steps, and its statistics are in its `history`.")
    if set(model.parameters()).isdisjoint(parameters_of(optimizer)):
        raise ValueError(f"None of the optimiser's parameters belongs to this {type(model).__name__}.")
    return optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def params_of(model: nn.Module, parameters: list[Tensor]) -> list[Param]:
    known: dict[Tensor, Param] = dict(zip(model.parameters(), model_params(model), strict=True))
    return [known.get(parameter) or make_param(parameter, "vector", ()) for parameter in parameters]


def before_update(optimizer: torch.optim.Optimizer, function: Callable[[Any], None]) -> RemovableHandle:
    """Calls `function` in each `step` once the gradients are there, with the closure's result if there is one."""

    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return function(None)

        # A pre-hook runs before the closure, which has yet to make the gradients.
        def followed() -> Any:
            result = closure()
            function(result)
            return result

        return args[:1], kwargs | {"closure": followed}

    return optimizer.register_step_pre_hook(hook)

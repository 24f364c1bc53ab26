"""The parameter groups: their parameters as the core sees them, and what they show to loggers and schedulers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.params import Param, guess_role, make_param, model_params
from lhopt_env.optim.settings import OptimSettings

Group = dict[str, Any]
_MAIN_ROLES = ("hidden", "head", "embedding", "vector")
# What schedulers and loops write to.
_WATCHED = ("lr", "weight_decay", "betas", "momentum", "eps", "maximize")


def flattened(groups: Sequence[Group]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def params_of(groups: Sequence[Group], model: nn.Module | None) -> dict[Tensor, Param]:
    in_model = {} if model is None else dict(zip(model.parameters(), model_params(model), strict=True))
    last, params = next((each for each in reversed(flattened(groups)) if each.ndim > 1), None), {}
    for group in groups:
        for index, each in enumerate(group["params"]):
            names = (group["param_names"][index],) if "param_names" in group else ()
            params[each] = in_model.get(each) or make_param(each, guess_role(each, each is last), names)
    return params


def with_options(param: Param, group: Group, settings: OptimSettings) -> Param:
    decay = group.get("own_weight_decay", group.get("weight_decay"))
    decay = settings.weight_decay if decay is None else decay
    param.lr, param.weight_decay = group.get("start_lr"), decay if param.decays else 0.0
    return param


class Ascent:
    """Negates the gradients of the groups with `maximize`, and leaves the user's own as they are."""

    def __init__(self, groups: Sequence[Group], parameters: Sequence[Tensor]) -> None:
        ascending = set(flattened([group for group in groups if group.get("maximize")]))
        self._indices = [index for index, parameter in enumerate(parameters) if parameter in ascending]

    def __call__(self, gradients: list[Any]) -> list[Any]:
        if self._indices and (present := [index for index in self._indices if gradients[index] is not None]):
            for index, negated in zip(present, torch._foreach_neg([gradients[i] for i in present]), strict=True):
                gradients[index] = negated
        return gradients


class Display:
    """Shows each group's "lr" and "weight_decay": those of its largest hidden matrix, or of the next best parameter."""

    def __init__(self, groups: Sequence[Group], parameters: Sequence[Tensor], core: InnerOptimizer) -> None:
        ranks = [(not param.trainable, _MAIN_ROLES.index(param.role), -param.size) for param in core.params]
        index_of = {parameter: index for index, parameter in enumerate(parameters)}
        indices = ([index_of[parameter] for parameter in group["params"]] for group in groups)
        self._main = [min(own, key=ranks.__getitem__, default=0) for own in indices]
        for group in groups:
            group.setdefault("own_weight_decay", group.get("weight_decay"))
            # `OneCycleLR` and `CyclicLR` insist on this key.
            group["betas"] = (core.settings.momentum, core.settings.adam_beta_two)
        self.show(groups, core)

    def show(self, groups: Sequence[Group], core: InnerOptimizer) -> None:
        values, factor = core.hyper.values, core.clock.schedule(1).item()
        for group, main in zip(groups, self._main, strict=False):
            group["lr"], group["weight_decay"] = values["lr"].item(main) * factor, values["weight-decay"].item(main)
        self._shown = _options(groups)

    def overwritten(self, groups: Sequence[Group]) -> list[str]:
        """The options that someone else has written since `show`."""
        if (now := _options(groups)) == self._shown:
            return []
        pairs = list(zip(now, self._shown, strict=False))
        return [key for index, key in enumerate(_WATCHED) if any(new[index] != old[index] for new, old in pairs)]


def _options(groups: Sequence[Group]) -> list[tuple[Any, ...]]:
    return [tuple(map(group.get, _WATCHED)) for group in groups]

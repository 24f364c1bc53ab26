"""The parameter groups: their parameters as the core sees them, and what they show to loggers and schedulers."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.params import Param, guess_role, make_param, model_params
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.settings import ROLES

Group = dict[str, Any]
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
    decay = group.get("weight_decay")
    param.lr, param.weight_decay = group.get("start_lr"), settings.weight_decay if decay is None else decay
    return param


class Display:
    """Shows under each group's "lr" the rate of its main parameter: the largest hidden matrix, if it has one."""

    def __init__(self, groups: Sequence[Group], parameters: Sequence[Tensor], core: InnerOptimizer) -> None:
        index_of, params = {parameter: index for index, parameter in enumerate(parameters)}, core.params

        def rank(index: int) -> tuple[Any, ...]:
            param = params[index]
            return (
                not param.trainable,
                param.role == "vector",
                param.role == "embedding",
                ROLES.index(param.role),
                -param.size,
            )

        self._main = np.array(
            [min(map(index_of.__getitem__, group["params"]), key=rank, default=0) for group in groups]
        )
        for group in groups:
            # `OneCycleLR` and `CyclicLR` insist on this key.
            group["betas"] = (core.settings.momentum, core.settings.adam_beta_two)
        self.show(groups, core)

    def show(self, groups: Sequence[Group], core: InnerOptimizer) -> None:
        rates = core.hyper.values["lr"][0, self._main] * core.clock.schedule(1)[0]
        for group, rate in zip(groups, rates.tolist(), strict=False):
            group["lr"] = rate
        self._shown = _options(groups)

    def overwritten(self, groups: Sequence[Group]) -> list[str]:
        """The options that someone else has written since `show`."""
        if (now := _options(groups)) == self._shown:
            return []
        pairs = list(zip(now, self._shown, strict=False))
        return [key for index, key in enumerate(_WATCHED) if any(new[index] != old[index] for new, old in pairs)]


def _options(groups: Sequence[Group]) -> list[tuple[Any, ...]]:
    return [tuple(map(group.get, _WATCHED)) for group in groups]


class Replacements:
    """Notices parameters that were resized, replaced or added after the optimiser was made, and would not train."""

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

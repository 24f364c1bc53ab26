"""Any optimiser of `torch.optim`'s kind, in the place of our own rules."""

import copy
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lhopt_env.devices import upload_as
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.base import PLAIN, Coefficients, Rule
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.updater import Updater

# Where optimisers keep beta two, if not in "betas".
_BETA_TWO = ("alpha", "rho")
# An optimiser that starts with no momentum at all makes no buffer for it, and fails once it is raised.
_LEAST_MOMENTUM = 1e-12


class Outside(Rule):
    """The state is the outside optimiser's. Its direction is read from what it does to the weights."""

    buffers = ()


def _build(factory: Any, tensors: Sequence[Tensor]) -> torch.optim.Optimizer:
    """A group for each tensor, so that each can have hyperparameters of its own."""
    rate = inspect.signature(factory).parameters.get("lr")
    needed = {"lr": 1e-3} if rate is not None and rate.default is rate.empty else {}
    optimizer = factory(list(tensors), **needed)
    if not isinstance(optimizer, torch.optim.Optimizer) or "lr" not in optimizer.param_groups[0]:
        raise ValueError(f"A rule must make a torch optimiser with an 'lr' in its groups, not {optimizer!r:.80}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS evaluates the loss by itself, so it cannot be a rule that is given gradients.")
    groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
    optimizer.param_groups = [groups[tensor] | {"params": [tensor]} for tensor in tensors if tensor in groups]
    return optimizer


class TorchUpdater(Updater):
    """For one member. `settings` holds the optimiser's own starting values, which the agent's moves multiply."""

    def __init__(self, params: Sequence[Param], settings: OptimSettings) -> None:
        super().__init__(params, 1, settings, PLAIN)
        # The optimiser is given proxies, so that the user's gradients and 16-bit weights are left as they are.
        self._proxies = {
            i: torch.nn.Parameter(p.weight.detach()) for i, p in enumerate(params) if p.is_float and p.size
        }
        self.optimizer = _build(settings.rule, list(self._proxies.values()))
        self._moved = settings.moved
        group = self.optimizer.param_groups[0]
        betas = group.get("betas") or (group.get("momentum"), next((group[k] for k in _BETA_TWO if k in group), None))
        own = {"momentum": betas[0], "adam_beta_two": betas[1], "adam_eps": group.get("eps"), "lr": group["lr"]}
        own["weight_decay"] = group.get("weight_decay", 0.0)
        given = settings.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        self.settings = settings.model_copy(update={k: v for k, v in own.items() if isinstance(v, int | float)} | given)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchUpdater":
        twin = memo[id(self)] = copy.copy(self)
        twin.__setstate__(copy.deepcopy(vars(twin), memo))
        # torch's copy of an optimiser drops the attributes that a subclass has added.
        vars(twin.optimizer).update(copy.deepcopy(vars(self.optimizer), memo))
        return twin

    def rule_of(self, param: Param, whitened: bool | None = None) -> Rule:
        return Outside()

    def _set(self, group: dict[str, Any], values: dict[str, float]) -> None:
        first, second = 1 - values["momentum"], 1 - values["adam-beta-two"]
        wanted: dict[str, Any] = {"weight_decay": values["weight-decay"], "eps": values["adam-eps"]}
        if "momentum" in self._moved:
            wanted["momentum"] = max(first, _LEAST_MOMENTUM)
        if group.get("betas"):
            group["betas"] = (first, second, *group["betas"][2:])
        else:
            wanted |= dict.fromkeys(_BETA_TWO, second) if "adam-beta-two" in self._moved else {}
        group |= {key: value for key, value in wanted.items() if isinstance(group.get(key), int | float)}

    def update(
        self, gradients: Gradients, scale: np.ndarray | float, due: np.ndarray, schedule: np.ndarray, *unused: Any
    ) -> None:
        self._count(due, scale, schedule)
        k, values = Coefficients(*self.table[:, 0]), self._values
        groups = {group["params"][0]: group for group in self.optimizer.param_groups}
        for index, proxy in self._proxies.items():
            proxy.data, gradient = self._params[index].weight.detach(), gradients[index]
            proxy.grad = None if gradient is None else gradient * k.scale[index]
            if proxy in groups:
                groups[proxy]["lr"] = float(k.lr[index])
                self._set(groups[proxy], {name: float(value[0, index]) for name, value in values.items()})
        before = [bucket.sketch(bucket.weights()).clone() for bucket in self.buckets]
        self.optimizer.step()
        self.optimizer.zero_grad()
        for bucket, old in zip(self.buckets, before, strict=True):
            moves = bucket.by_stack(old.sub_(bucket.sketch(bucket.weights())))
            for indices, move in zip(bucket.stacks, moves, strict=True):
                move.div_(upload_as(np.maximum(k.lr[indices, None], 1e-30), old))
            bucket.state["direction"].copy_(old)

    def momentum(self, bucket: Bucket) -> Tensor:
        states = [self.optimizer.state.get(self._proxies[index], {}) for index in bucket.indices]
        # torch's "momentum_buffer" is a sum, and its "exp_avg" a mean.
        mix = 1 - self.optimizer.param_groups[0].get("momentum", 0.0)
        found = [
            s["momentum_buffer"] * mix if s.get("momentum_buffer") is not None else s.get("exp_avg") for s in states
        ]
        pairs = zip(found, bucket.params, strict=True)
        return bucket.sketch(bucket.flatten([torch.zeros_like(p.weight) if m is None else m for m, p in pairs]))

    def continue_from(self, earlier: Any) -> None:
        self._take(earlier.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """The outside optimiser's state and groups by parameter, not copied. Some keep estimates in the groups."""
        groups = {group["params"][0]: group for group in self.optimizer.param_groups}
        proxies = {index: proxy for index, proxy in self._proxies.items() if proxy in groups}
        return {
            # First, so that their leaves have the same places in a new optimiser's state as in a saved one.
            "groups": {i: {k: v for k, v in groups[proxy].items() if k != "params"} for i, proxy in proxies.items()},
            "state": {index: dict(self.optimizer.state.get(proxy, {})) for index, proxy in proxies.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Copies it, in each parameter's present precision and to its device."""
        saved = copy.deepcopy(saved)
        for index, state in saved["state"].items():
            placed = partial(_placed, self._params[index].weight)
            saved["state"][index] = pytree.tree_map_only(Tensor, placed, state)
        self._take(saved)

    def _take(self, saved: dict[str, Any]) -> None:
        groups = {group["params"][0]: group for group in self.optimizer.param_groups}
        for index, state in saved["state"].items():
            if state:
                self.optimizer.state[self._proxies[index]].update(state)
        for index, group in saved["groups"].items():
            groups[self._proxies[index]].update(group)


def _placed(weight: Tensor, value: Tensor) -> Tensor:
    """A count of steps stays where its optimiser made it."""
    precise = torch.promote_types(weight.dtype, torch.float32) if value.is_floating_point() else None
    return value.to(weight.device, precise) if value.ndim else value

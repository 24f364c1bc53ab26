"""The rule `adamw`."""

from typing import Any

import torch
from torch import Tensor

from lhopt_env.optim.rules.base import Context, Rule


def _direction(u: Tensor, momentum: Tensor, variance: Tensor, eps: Any, gain: Any) -> None:
    torch.div(momentum, torch.sqrt(variance, out=u).add_(eps), out=u).mul_(gain)


def take_gradient(u: Tensor, momentum: Tensor, variance: Tensor, gradient: Tensor, *numbers: Any) -> None:
    scale, mix, mix_two, eps, gain = numbers
    momentum.lerp_(torch.mul(gradient, scale, out=u), mix)
    variance.lerp_(u.mul_(u), mix_two)
    _direction(u, momentum, variance, eps, gain)


class Adam(Rule):
    """u = m / (sqrt(v) + eps), both bias-corrected (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

    buffers, elementwise = ("momentum", "variance"), True

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        k = context.k
        numbers = (k.scale, k.mix, k.mix_two, k.eps, k.adam_gain)
        context.kernels.along_rows(take_gradient, u, state["momentum"], state["variance"], gradient, *numbers)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        u, k = torch.empty_like(state["momentum"]), context.k
        context.kernels.along_rows(_direction, u, state["momentum"], state["variance"], k.eps, k.adam_gain)
        return u

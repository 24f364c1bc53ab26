"""The rule `sgd`."""

from typing import Any

import torch
from torch import Tensor

from lhopt_env.optim.rules.base import Context, Rule


class Sgd(Rule):
    """u = m / the running RMS of the gradient, so that the rate is a step size in the weights' unit, as Adam's is."""

    elementwise = True

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        k = context.k
        context.kernels.along_rows(_step, u, state["momentum"], gradient, k.scale, k.mix, k.sgd_gain)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        return state["momentum"] * context.k.sgd_gain


def _step(u: Tensor, momentum: Tensor, gradient: Tensor, scale: Any, mix: Any, gain: Any) -> None:
    torch.mul(momentum.lerp_(gradient * scale, mix), gain, out=u)


class PlainSgd(Rule):
    """`torch.optim.SGD`: u is the undamped sum of gradients, with the weight decay inside it."""

    buffers, elementwise = ("momentum", "direction"), True

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        k = context.k
        gradient, penalty = gradient * k.scale, context.weights() * k.weight_decay
        state["momentum"].lerp_(gradient, k.mix)
        # The decoupled decay that follows every rule puts the penalty back.
        torch.sub(state["direction"].mul_(1 - k.mix).add_((gradient + penalty) * (k.mix > 0)), penalty, out=u)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        return state["direction"]

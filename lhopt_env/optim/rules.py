"""The update rules."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lhopt_env.backends.c.compiler import Compiler
from lhopt_env.devices import gains_from_bfloat16
from lhopt_env.optim.params import Param
from lhopt_env.optim.shampoo import Shampoo
from lhopt_env.optim.transform import Coefficients, Refreshing, Stack, Transform, descend


@cache
def _late_step(device: torch.device) -> Tensor:
    return torch.full((), 1e9, dtype=torch.float32, device=device)


def _quotient(momentum: Tensor, variance: Tensor, eps: Any, out: Tensor | None = None) -> Tensor:
    size = torch.sqrt(variance, out=out).add_(eps)
    return torch.div(momentum, size, out=size)


def _adam(weight: Tensor, momentum: Tensor, variance: Tensor, gradient: Tensor, *numbers: Any) -> None:
    scale, mix, mix_two, eps, rate, shrink = numbers
    gradient = gradient * scale
    momentum.lerp_(gradient, mix)
    variance.lerp_(gradient.mul_(gradient), mix_two)
    descend(weight, _quotient(momentum, variance, eps, gradient), rate, shrink)


def _adam_direction(out: Tensor, momentum: Tensor, variance: Tensor, eps: Any, gain: Any) -> None:
    _quotient(momentum, variance, eps, out).mul_(gain)


class Adam:
    """u = m / (sqrt(v) + eps), both bias-corrected (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

    buffers: tuple[str, ...] = ("momentum", "variance")
    refreshing: Refreshing | None = None

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        tensors = (param.weight, param.state["momentum"], param.state["variance"], gradient)
        stack.compiler.along_rows(_adam, *tensors, k.scale, k.mix, k.mix_two, k.eps, k.adam_rate, k.shrink)

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        u = torch.empty_like(param.state["variance"])
        compiler.along_rows(_adam_direction, u, param.state["momentum"], param.state["variance"], k.eps, k.adam_gain)
        return u

    @staticmethod
    def update_fused(params: Sequence[Param], gradients: list[Tensor], k: Coefficients) -> None:
        """`update` for one member, in a single pass over memory."""
        device = gradients[0].device
        # At so late a step the kernel's own corrections are 1, and ours go into the rate and epsilon.
        late = _late_step(device)
        torch._fused_adamw_(
            [param.weight for param in params],
            gradients,
            [param.state["momentum"] for param in params],
            [param.state["variance"] for param in params],
            [],
            [late] * len(params),
            lr=k.adam_rate,
            beta1=1 - k.mix,
            beta2=1 - k.mix_two,
            weight_decay=k.weight_decay / k.adam_gain,
            eps=k.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if k.scale == 1 else torch.full((), 1 / k.scale, dtype=torch.float32, device=device),
        )


def _sgd(weight: Tensor, momentum: Tensor, gradient: Tensor, scale: Any, mix: Any, gain: Any, *descent: Any) -> None:
    descend(weight, momentum.lerp_(gradient * scale, mix) * gain, *descent)


class Sgd:
    """u = m / the running RMS of the gradient, so that the rate is a step size in the weights' unit, as Adam's is."""

    buffers: tuple[str, ...] = ("momentum",)
    refreshing: Refreshing | None = None

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        numbers = (k.scale, k.mix, k.sgd_gain, k.lr, k.shrink)
        stack.compiler.along_rows(_sgd, param.weight, param.state["momentum"], gradient, *numbers)

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        return param.state["momentum"] * k.sgd_gain


class PlainSgd:
    """`torch.optim.SGD`: u is the undamped sum of gradients, with the weight decay inside it."""

    buffers: tuple[str, ...] = ("momentum", "direction")
    refreshing: Refreshing | None = None

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        gradient = gradient * k.scale
        param.state["momentum"].lerp_(gradient, k.mix)
        updating = k.mix > 0
        param.state["direction"].mul_(1 - k.mix).add_((gradient + param.weight * k.weight_decay) * updating)
        param.weight.sub_(param.state["direction"] * k.lr)

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        return param.state["direction"]


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Brings the singular values of `[members, rows, columns]` near 1, by five quintic Newton-Schulz steps.

    The coefficients are those of Jordan et al. 2024.
    """
    if dtype is None:
        dtype = torch.bfloat16 if gains_from_bfloat16(matrices) else matrices.dtype
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(dtype)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-30)
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon:
    """u = the orthogonalised Nesterov momentum (Jordan et al. 2024), at an RMS of about 0.2 (Liu et al. 2025)."""

    buffers: tuple[str, ...] = ("momentum", "direction")
    refreshing: Refreshing | None = None

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        gradient = gradient * k.scale
        momentum, kept = param.state["momentum"].lerp_(gradient, k.mix), param.state["direction"]
        ahead = momentum.lerp(gradient, k.mix).reshape(stack.members, *param.matrix)
        gain = 0.2 * max(param.matrix) ** 0.5
        u = stack.compiler.across_members(
            orthogonalise, ahead if stack.rows is None else ahead[stack.rows], stack.dtype
        )
        if stack.rows is None:
            kept.copy_(u.reshape(kept.shape)).mul_(gain)
        else:
            moving = k.mix[stack.rows] > 0
            kept[stack.rows] = torch.where(moving, u.flatten(1).to(kept.dtype) * gain, kept[stack.rows])
        descend(param.weight, kept, k.lr, k.shrink)

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        return param.state["direction"]


ADAM = Adam()

# A larger table of words has gradients in few of its rows, which a fixed RMS would push far too hard.
LARGEST_VOCABULARY = 4096
# From this many weights on, Shampoo keeps its state within 1.5 times AdamW's. Below, it spends a few MB to be better.
COMPACT_FROM = 250_000


def _shampoo(param: Param, scale_free: bool, weights: int) -> Transform:
    if (
        param.role == "vector"
        or min(param.matrix) < 2
        or (param.role != "hidden" and param.matrix[0] > LARGEST_VOCABULARY)
    ):
        return ADAM
    return Shampoo(param.matrix, compact=weights >= COMPACT_FROM)


# For each rule: from a param, the setting `scale_free` and the number of weights in the model to the param's transform.
RULES: dict[str, Callable[[Param, bool, int], Transform]] = {
    "adamw": lambda param, scale_free, weights: ADAM,
    "sgd": lambda param, scale_free, weights: Sgd() if scale_free else PlainSgd(),
    "muon": lambda param, scale_free, weights: Muon() if param.role == "hidden" else ADAM,
    "shampoo": _shampoo,
}

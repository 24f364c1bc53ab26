"""The rule `adamw`."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from lhopt_env.optim.rules.base import Coefficients, Context, Rule


def _direction(out: Tensor, momentum: Tensor, variance: Tensor, eps: Tensor, gain: Tensor) -> None:
    torch.div(momentum, torch.sqrt(variance, out=out).add_(eps), out=out).mul_(gain)


def _step(out: Tensor, momentum: Tensor, variance: Tensor, gradient: Tensor, *numbers: Tensor) -> None:
    scale, mix, mix_two, eps, gain = numbers
    gradient = gradient * scale
    momentum.lerp_(gradient, mix)
    variance.lerp_(gradient.mul_(gradient), mix_two)
    _direction(out, momentum, variance, eps, gain)


class Adam(Rule):
    """u = m / (sqrt(v) + eps), both bias-corrected (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

    buffers, elementwise = ("momentum", "variance"), True

    def direction(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> Tensor:
        u, k = torch.empty_like(state["momentum"]), context.k
        numbers = (k.scale, k.mix, k.mix_two, k.eps, k.adam_gain)
        context.kernels.along_rows(_step, u, state["momentum"], state["variance"], gradient, *numbers)
        return u

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        u, k = torch.empty_like(state["momentum"]), context.k
        context.kernels.along_rows(_direction, u, state["momentum"], state["variance"], k.eps, k.adam_gain)
        return u


@cache
def _late_step(device: torch.device) -> Tensor:
    return torch.full((), 1e9, dtype=torch.float32, device=device)


@lru_cache(maxsize=1)
def _as_tensor(number: float, dtype: torch.dtype) -> Tensor:
    """A Python number would be made into a tensor again for each gradient."""
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def fused_update(groups: Mapping[tuple[Any, Any], Sequence[tuple[Tensor, Tensor, Tensor, Tensor]]]) -> None:
    """Updates contiguous weights from their gradients, momenta and variances, in a single pass over memory.

    Each group is under its coefficients, and its tensors' dtype and device.
    """
    for (numbers, (dtype, device)), tensors in groups.items():
        k, (weights, gradients, momenta, variances) = Coefficients(*numbers), zip(*tensors, strict=True)
        torch._fused_adamw_(
            weights,
            # The kernel's own scaling would overwrite the user's gradients.
            gradients if k.scale == 1 else torch._foreach_mul(gradients, _as_tensor(k.scale, dtype)),
            momenta,
            variances,
            [],
            # At so late a step the kernel's own corrections are 1, and ours go into the rate and epsilon.
            [_late_step(device)] * len(weights),
            lr=k.lr * k.adam_gain,
            beta1=1 - k.mix,
            beta2=1 - k.mix_two,
            weight_decay=k.weight_decay / k.adam_gain,
            eps=k.eps,
            amsgrad=False,
            maximize=False,
        )

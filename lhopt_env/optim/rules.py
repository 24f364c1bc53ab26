"""The update rules."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from lhopt_env.optim.shampoo import Shampoo
from lhopt_env.optim.slots import Slot
from lhopt_env.optim.transform import Coefficients, Stack, Transform, descend


@cache
def _late_step(device: torch.device) -> Tensor:
    return torch.full((), 1e9, dtype=torch.float32, device=device)


class Adam:
    """u = m / (sqrt(v) + eps), both bias-corrected (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

    buffers: tuple[str, ...] = ("momentum", "variance")

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        slot.state["momentum"].lerp_(gradient, k.mix)
        slot.state["variance"].lerp_(gradient.square_(), k.mix_two)
        descend(slot.weight, self._quotient(slot, k, gradient), k.adam_rate, k.shrink)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return self._quotient(slot, k, None).mul_(k.adam_gain)

    @staticmethod
    def _quotient(slot: Slot, k: Coefficients, out: Tensor | None) -> Tensor:
        size = torch.sqrt(slot.state["variance"], out=out).add_(k.eps)
        return torch.div(slot.state["momentum"], size, out=size)

    @staticmethod
    def update_fused(slots: Sequence[Slot], gradients: list[Tensor], k: Coefficients, scale: float) -> None:
        """`update` of `scale * gradient` for one member, in a single pass over memory."""
        device = gradients[0].device
        # At so late a step the kernel's own corrections are 1, and ours go into the rate and epsilon.
        late = _late_step(device)
        torch._fused_adamw_(
            [slot.weight for slot in slots],
            gradients,
            [slot.state["momentum"] for slot in slots],
            [slot.state["variance"] for slot in slots],
            [],
            [late] * len(slots),
            lr=k.adam_rate,
            beta1=1 - k.mix,
            beta2=1 - k.mix_two,
            weight_decay=k.weight_decay / k.adam_gain,
            eps=k.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if scale == 1 else torch.full((), 1 / scale, dtype=torch.float32, device=device),
        )


class Sgd:
    """u = m / the running RMS of the gradient, so that the rate is a step size in the weights' unit, as Adam's is."""

    buffers: tuple[str, ...] = ("momentum",)

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        slot.state["momentum"].lerp_(gradient, k.mix)
        descend(slot.weight, self.direction(slot, k), k.lr, k.shrink)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return slot.state["momentum"] * k.sgd_gain


class PlainSgd:
    """`torch.optim.SGD`: u is the undamped sum of gradients, with the weight decay inside it."""

    buffers: tuple[str, ...] = ("momentum", "direction")

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        slot.state["momentum"].lerp_(gradient, k.mix)
        updating = k.mix > 0
        slot.state["direction"].mul_(1 - k.mix).add_((gradient + slot.weight * k.weight_decay) * updating)
        slot.weight.sub_(slot.state["direction"] * k.lr)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return slot.state["direction"]


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Brings the singular values of `[members, rows, columns]` near 1, by five quintic Newton-Schulz steps.

    The coefficients are those of Jordan et al. 2024.
    """
    if dtype is None:
        dtype = torch.bfloat16 if matrices.is_cuda else matrices.dtype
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

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        momentum, kept = slot.state["momentum"].lerp_(gradient, k.mix), slot.state["direction"]
        ahead = momentum.lerp(gradient, k.mix).reshape(stack.members, *slot.matrix)
        gain = 0.2 * max(slot.matrix) ** 0.5
        if stack.rows is None:
            kept.copy_(orthogonalise(ahead, stack.dtype).reshape(kept.shape)).mul_(gain)
        else:
            kept[stack.rows] = orthogonalise(ahead[stack.rows], stack.dtype).flatten(1).to(kept.dtype) * gain
        descend(slot.weight, kept, k.lr, k.shrink)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return slot.state["direction"]


ADAM = Adam()

# A larger table of words has gradients in few of its rows, which a fixed RMS would push far too hard.
LARGEST_VOCABULARY = 4096
# From this many weights on, Shampoo keeps its state within 1.5 times AdamW's. Below, it spends a few MB to be better.
COMPACT_FROM = 250_000


def _shampoo(slot: Slot, scale_free: bool, weights: int) -> Transform:
    if slot.role == "vector" or min(slot.matrix) < 2 or (slot.role != "hidden" and slot.matrix[0] > LARGEST_VOCABULARY):
        return ADAM
    return Shampoo(slot.matrix, compact=weights >= COMPACT_FROM)


# For each rule: from a slot, the setting `scale_free` and the number of weights in the model to the slot's transform.
RULES: dict[str, Callable[[Slot, bool, int], Transform]] = {
    "adamw": lambda slot, scale_free, weights: ADAM,
    "sgd": lambda slot, scale_free, weights: Sgd() if scale_free else PlainSgd(),
    "muon": lambda slot, scale_free, weights: Muon() if slot.role == "hidden" else ADAM,
    "shampoo": _shampoo,
}

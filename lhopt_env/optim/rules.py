"""Update rules. Each is written once, for one member (coefficients are floats) and for a stack (they are columns)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lhopt_env.optim.slots import Slot


class Coefficients(NamedTuple):
    """One slot's numbers for one update: floats, or `[members, 1]`.

    A member that does not update has `lr`, `mix` and `mix_two` zero, which leaves it as it is, bit for bit.
    """

    lr: Any
    weight_decay: Any
    shrink: Any
    """1 - lr weight_decay."""
    mix: Any
    """1 - beta."""
    mix_two: Any
    adam_gain: Any
    """Both of Adam's bias corrections as one factor. They come from the products of all betas so far, since the usual
    `1 - beta ** step` is wrong once a beta has moved."""
    adam_rate: Any
    """lr adam_gain."""
    eps: Any
    """Epsilon, for the variance before its correction."""
    sgd_gain: Any
    """The momentum's bias correction, over the running RMS of the whole gradient."""


class Stack(NamedTuple):
    """What all slots share in one update."""

    members: int
    rows: Tensor | None
    """The members that update, or `None` for all."""
    dtype: torch.dtype | None
    """For orthogonalising."""


class Transform(Protocol):
    buffers: tuple[str, ...]
    """The names of its state. Each has the weight's shape, and starts at zero."""

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        """Takes the gradient into the state, and moves the weight. It may use the gradient as scratch space."""

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        """u of the last update: the step before the rate and the weight decay."""


def _descend(weight: Tensor, direction: Tensor, rate: Any, shrink: Any) -> None:
    if isinstance(rate, Tensor):
        weight.mul_(shrink).addcmul_(direction, rate, value=-1)
    else:
        weight.mul_(shrink).add_(direction, alpha=-rate)


class Adam:
    """u = m / (sqrt(v) + eps), both bias-corrected (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

    buffers: tuple[str, ...] = ("momentum", "variance")

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        slot.state["momentum"].lerp_(gradient, k.mix)
        slot.state["variance"].lerp_(gradient.square_(), k.mix_two)
        _descend(slot.weight, self._quotient(slot, k, gradient), k.adam_rate, k.shrink)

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
        late = torch.full((), 1e9, dtype=torch.float32, device=device)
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
        _descend(slot.weight, self.direction(slot, k), k.lr, k.shrink)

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
        _descend(slot.weight, kept, k.lr, k.shrink)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return slot.state["direction"]


ADAM = Adam()

# For each rule, the transform of the hidden matrices and that of the other weights.
RULES: dict[str, tuple[Transform, Transform]] = {
    "adamw": (ADAM, ADAM),
    "sgd": (Sgd(), Sgd()),
    "muon": (Muon(), ADAM),
}


def transform_for(rule: str, slot: Slot, scale_free: bool) -> Transform:
    if rule == "sgd" and not scale_free:
        return PlainSgd()
    return RULES[rule][slot.role != "hidden"]

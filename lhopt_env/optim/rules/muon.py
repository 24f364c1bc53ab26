"""The rule `muon`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lhopt_env.devices import gains_from_bfloat16
from lhopt_env.optim.rules.base import Context, Rule, look_ahead


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Brings the singular values of `[stack, rows, columns]` near 1, by five quintic Newton-Schulz steps.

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


@dataclass(frozen=True)
class Muon(Rule):
    """u = the orthogonalised Nesterov momentum (Jordan et al. 2024), at an RMS of about 0.2 (Liu et al. 2025)."""

    dtype: torch.dtype | None

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        context.kernels.along_rows(look_ahead, u, state["momentum"], gradient, context.k.scale, context.k.mix)
        for _, x, _ in context.stacks:
            x.copy_(context.kernels.across_members(orthogonalise, x, self.dtype)).mul_(0.2 * max(x.shape[1:]) ** 0.5)

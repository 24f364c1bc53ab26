"""The rule `shampoo`: KL-Shampoo (Lin et al. 2025) with Nesterov momentum, at Muon's fixed size of update."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.backends.c.compiler import Compiler
from lhopt_env.optim.params import Param
from lhopt_env.optim.transform import Coefficients, Refreshing, Stack, descend

# Larger blocks whiten better, and cost their size in time and memory per weight.
LARGEST_BLOCK = 128
# The weight of each gradient in the Gram matrices.
GRAM_MIX = 0.05
# Added to eigenvalues whose mean is 1, so that no direction is raised more than a hundredfold.
DAMPING = 1e-4
# Steps between new preconditioners. Thirty cost a tenth of the speed-up, and two gained nothing.
REFRESH_STEPS = 10
# Updates that get new preconditioners in any case, since the first Gram matrices change fast.
FIRST_REFRESHES = 4
UPDATE_RMS = 0.2


def inverse_root(matrices: Tensor) -> Tensor:
    """A^(-1/2) for `[blocks, size, size]` whose eigenvalues are at least `DAMPING`, and about 1 on average.

    This is the coupled Newton-Schulz iteration (Higham 1997), with each step stretched to suit the known range of
    eigenvalues. Unlike `eigh` it is all batched products, and cannot raise on one member's bad values.
    """
    # A GPU may round float32 products to ten bits, under which the iteration diverges.
    y = matrices.double() if matrices.is_cuda else matrices
    scale = 1.01 * torch.linalg.matrix_norm(y, keepdim=True)
    identity = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
    y, z, lowest = y / scale, identity, math.sqrt(DAMPING / (1.6 * y.shape[-1]))
    while lowest < 0.999:
        # A longer stretch would fold the largest eigenvalues to near zero, and lose their digits.
        stretch = min(1.55, math.sqrt(3 / (1 + lowest + lowest**2)))
        linear, cubic = 1.5 * stretch, 0.5 * stretch**3
        lowest *= linear - cubic * lowest**2
        if z is identity:
            z = factor = torch.add(linear * identity, y, alpha=-cubic)
        else:
            factor = torch.baddbmm(identity, z, y, beta=linear, alpha=-cubic)
            z = torch.bmm(factor, z)
        y = torch.bmm(y, factor) if lowest < 0.999 else y
    return (z / scale.sqrt()).to(matrices.dtype)


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-30)


class Side(NamedTuple):
    """The rows, or the columns, of a matrix, in equal blocks that each have a Gram matrix and its inverse root.

    Both are kept as `[members, blocks * size, size]`.
    """

    length: int
    blocks: int
    size: int

    @classmethod
    def of(cls, length: int, most_numbers: float) -> "Side":
        blocks = math.ceil(length / LARGEST_BLOCK)
        while blocks < length and 2 * blocks * math.ceil(length / blocks) ** 2 > most_numbers:
            blocks += 1
        return cls(length, blocks, math.ceil(length / blocks))

    @property
    def padding(self) -> int:
        return self.blocks * self.size - self.length

    def split(self, x: Tensor) -> Tensor:
        """`[members, length, other]` to `[members * blocks, size, other]`."""
        return x if self.blocks == 1 else x.reshape(-1, self.size, x.shape[2])

    def whiten(self, root: Tensor, x: Tensor) -> Tensor:
        """The root times `[members, length, other]`."""
        return torch.bmm(root, x) if self.blocks == 1 else torch.bmm(self.split(root), self.split(x)).view(x.shape)

    def add(self, gram: Tensor, x: Tensor, mix: Tensor | float) -> None:
        blocks = self.split(x)
        gram.lerp_(torch.bmm(blocks, blocks.mT).view(gram.shape), mix)

    def root(self, gram: Tensor, count: Tensor | float) -> Tensor:
        blocks = gram.view(-1, self.blocks, self.size, self.size)
        mean = blocks.diagonal(dim1=2, dim2=3).mean((1, 2)).clamp_(min=1e-36)
        # The first few gradients span few directions, and say nothing of the others.
        seen = count[..., None, None] if isinstance(count, Tensor) else count
        damping = torch.eye(self.size, dtype=gram.dtype, device=gram.device) * (DAMPING + 0.5 / seen**2)
        return inverse_root((blocks / mean[:, None, None, None] + damping).flatten(0, 1)).view(gram.shape)


def _as_matrix(x: Tensor, left: Side, right: Side) -> Tensor:
    matrix = x.reshape(-1, left.length, right.length)
    return F.pad(matrix, (0, right.padding, 0, left.padding)) if left.padding or right.padding else matrix


def _estimate(left: Side, right: Side, gradient: Tensor, count: Any, momentum_mix: Any, *state: Tensor) -> None:
    """Takes the gradient into the Gram matrices."""
    left_root, right_root, left_gram, right_gram = state
    g = _as_matrix(gradient, left, right)
    size = _norms(g)
    if isinstance(count, Tensor):
        mix = (count.reciprocal().clamp_(min=GRAM_MIX) * (momentum_mix > 0))[..., None]
    else:
        mix = max(GRAM_MIX, 1 / count)
    by_right, by_left = right.whiten(right_root, g.mT), left.whiten(left_root, g)
    left.add(left_gram, by_right.mul_(size / _norms(by_right)).mT, mix)
    right.add(right_gram, by_left.mul_(size / _norms(by_left)).mT, mix)


def _precondition(left: Side, right: Side, ahead: Tensor, left_root: Tensor, right_root: Tensor) -> Tensor:
    u = left.whiten(left_root, right.whiten(right_root, _as_matrix(ahead, left, right).mT).mT)
    if left.padding or right.padding:
        u = u[:, : left.length, : right.length]
    return u.div_(_norms(u).div_(UPDATE_RMS * (left.length * right.length) ** 0.5)).reshape(ahead.shape)


def _look_ahead(ahead: Tensor, momentum: Tensor, mix: Any) -> None:
    """Takes a gradient into the momentum, and turns it into the Nesterov momentum."""
    torch.lerp(momentum.lerp_(ahead, mix), ahead, mix, out=ahead)


def _descend(weight: Tensor, kept: Tensor, u: Tensor, mix: Any, rate: Any, shrink: Any) -> None:
    kept.copy_(torch.where(mix > 0, u, kept) if isinstance(mix, Tensor) else u)
    descend(weight, u, rate, shrink)


class Shampoo:
    """u = P N Q at an RMS of 0.2, where N is the Nesterov momentum.

    P and Q are the inverse roots of running means of (G Q)(G Q)' and (P G)'(P G), with G Q and P G scaled to the norm
    of G. Each side is thus estimated in the space that the other has whitened.

    With `compact`, blocks shrink until they hold one number per weight, and the two tensors that only the statistics
    read are kept in bfloat16.
    """

    buffers: tuple[str, ...] = ("momentum",)
    refreshing: Refreshing | None = Refreshing(REFRESH_STEPS, FIRST_REFRESHES)

    def __init__(self, matrix: tuple[int, int], compact: bool) -> None:
        most_numbers = math.prod(matrix) / 2 if compact else math.inf
        self._sides = {"left": Side.of(matrix[0], most_numbers), "right": Side.of(matrix[1], most_numbers)}
        self._compact = compact

    def begin(self, param: Param, members: int) -> None:
        momentum = param.state["momentum"]
        dtype = torch.bfloat16 if self._compact else momentum.dtype
        param.state["direction"] = torch.zeros_like(momentum, dtype=dtype)
        param.state["previous"] = param.state.get("previous", torch.zeros_like(momentum)).to(dtype)
        for name, side in self._sides.items():
            param.state[f"{name}_gram"] = momentum.new_zeros(members, side.blocks * side.size, side.size)
            param.state[f"{name}_root"] = torch.zeros_like(param.state[f"{name}_gram"])

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        state, sides, rows, compiler = param.state, tuple(self._sides.values()), stack.refresh, stack.compiler
        if "direction" not in state:
            self.begin(param, stack.members)
            rows = torch.arange(stack.members, device=gradient.device)
        roots, grams = (state["left_root"], state["right_root"]), (state["left_gram"], state["right_gram"])
        if rows is not None:
            # A run that has just begun has zero roots, and starts from the identity.
            for side, root in zip(sides, roots, strict=True):
                diagonal = root.view(-1, side.size, side.size).diagonal(dim1=1, dim2=2)
                diagonal.add_(diagonal == 0)
        gradient = gradient * k.scale
        compiler.across_members(_estimate, *sides, gradient, k.count, k.mix, *roots, *grams)
        if rows is not None:
            count = k.count[rows] if isinstance(k.count, Tensor) else k.count
            for side, root, gram in zip(sides, roots, grams, strict=True):
                root.index_copy_(0, rows, compiler.across_members(Side.root, side, gram.index_select(0, rows), count))
        compiler.along_rows(_look_ahead, gradient, state["momentum"], k.mix)
        u = compiler.across_members(_precondition, *sides, gradient, *roots)
        compiler.along_rows(_descend, param.weight, state["direction"], u, k.mix, k.lr, k.shrink)

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        return param.state["direction"].to(param.state["momentum"].dtype)

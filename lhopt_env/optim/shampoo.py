"""The rule `shampoo`: KL-Shampoo (Lin et al. 2025) with Nesterov momentum, at Muon's fixed size of update."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.optim.slots import Slot
from lhopt_env.optim.transform import Coefficients, Stack, descend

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
    y, z, lowest = y / scale, identity.expand_as(y), math.sqrt(DAMPING / (1.6 * y.shape[-1]))
    while lowest < 0.999:
        # A longer stretch would fold the largest eigenvalues to near zero, and lose their digits.
        stretch = min(1.55, math.sqrt(3 / (1 + lowest + lowest**2)))
        linear, cubic = 1.5 * stretch, 0.5 * stretch**3
        factor = torch.baddbmm(identity, z, y, beta=linear, alpha=-cubic)
        y, z, lowest = torch.bmm(y, factor), torch.bmm(factor, z), lowest * (linear - cubic * lowest**2)
    return (z / scale.sqrt()).to(matrices.dtype)


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-30)


class Side:
    """The rows, or the columns, of a matrix, in equal blocks that each have a Gram matrix and its inverse root."""

    def __init__(self, name: str, length: int, most_numbers: float) -> None:
        self.gram, self.root = f"{name}_gram", f"{name}_root"
        self.blocks = math.ceil(length / LARGEST_BLOCK)
        while self.blocks < length and 2 * self.blocks * math.ceil(length / self.blocks) ** 2 > most_numbers:
            self.blocks += 1
        self.size = math.ceil(length / self.blocks)
        self.padding = self.blocks * self.size - length

    def split(self, x: Tensor) -> Tensor:
        """`[members, length, other]` to `[members * blocks, size, other]`."""
        return x if self.blocks == 1 else x.reshape(-1, self.size, x.shape[2])

    def whiten(self, state: dict[str, Tensor], x: Tensor) -> Tensor:
        """The root times `[members, length, other]`."""
        if self.blocks == 1:
            return torch.bmm(state[self.root], x)
        return torch.bmm(state[self.root].view(-1, self.size, self.size), self.split(x)).view(x.shape)

    def add(self, state: dict[str, Tensor], x: Tensor, mix: Tensor | float) -> None:
        blocks, gram = self.split(x), state[self.gram]
        gram.lerp_(torch.bmm(blocks, blocks.mT).view(gram.shape), mix)

    def refresh(self, state: dict[str, Tensor], rows: Tensor, count: Tensor | float) -> None:
        gram = state[self.gram][rows].view(len(rows), self.blocks, self.size, self.size)
        mean = gram.diagonal(dim1=2, dim2=3).mean((1, 2)).clamp_(min=1e-36)
        gram = gram / mean[:, None, None, None]
        # The first few gradients span few directions, and say nothing of the others.
        seen = count[rows, None] if isinstance(count, Tensor) else count
        gram.diagonal(dim1=2, dim2=3).add_(DAMPING + 0.5 / seen**2)
        state[self.root][rows] = inverse_root(gram.flatten(0, 1)).view(len(rows), -1, self.size)


class Shampoo:
    """u = P N Q at an RMS of 0.2, where N is the Nesterov momentum.

    P and Q are the inverse roots of running means of (G Q)(G Q)' and (P G)'(P G), with G Q and P G scaled to the norm
    of G. Each side is thus estimated in the space that the other has whitened.

    With `compact`, blocks shrink until they hold one number per weight, and the two tensors that only the statistics
    read are kept in bfloat16.
    """

    buffers: tuple[str, ...] = ("momentum",)

    def __init__(self, matrix: tuple[int, int], compact: bool) -> None:
        most_numbers = math.prod(matrix) / 2 if compact else math.inf
        self._left, self._right = Side("left", matrix[0], most_numbers), Side("right", matrix[1], most_numbers)
        self._compact = compact

    def begin(self, slot: Slot, members: int) -> None:
        momentum = slot.state["momentum"]
        dtype = torch.bfloat16 if self._compact else momentum.dtype
        slot.state["direction"] = torch.zeros_like(momentum, dtype=dtype)
        slot.state["previous"] = slot.state.get("previous", torch.zeros_like(momentum)).to(dtype)
        for side in (self._left, self._right):
            slot.state[side.gram] = momentum.new_zeros(members, side.blocks * side.size, side.size)
            slot.state[side.root] = torch.zeros_like(slot.state[side.gram])

    def _as_matrix(self, x: Tensor, slot: Slot, members: int) -> Tensor:
        matrix = x.reshape(members, *slot.matrix)
        padding = (0, self._right.padding, 0, self._left.padding)
        return F.pad(matrix, padding) if any(padding) else matrix

    def update(self, slot: Slot, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        state, left, right, members = slot.state, self._left, self._right, stack.members
        refresh = stack.refresh
        if "direction" not in state:
            self.begin(slot, members)
            refresh = torch.arange(members, device=gradient.device)
        if refresh is not None:
            # A run that has just begun has zero roots, and starts from the identity.
            for side in (left, right):
                diagonal = state[side.root].view(members, side.blocks, side.size, side.size).diagonal(dim1=2, dim2=3)
                diagonal.add_(diagonal == 0)
        g = self._as_matrix(gradient, slot, members)
        size = _norms(g)
        if isinstance(k.count, Tensor):
            mix = (k.count.reciprocal().clamp_(min=GRAM_MIX) * (k.mix > 0))[..., None]
        else:
            mix = max(GRAM_MIX, 1 / k.count)
        by_right, by_left = right.whiten(state, g.mT), left.whiten(state, g)
        left.add(state, by_right.mul_(size / _norms(by_right)).mT, mix)
        right.add(state, by_left.mul_(size / _norms(by_left)).mT, mix)
        if refresh is not None:
            left.refresh(state, refresh, k.count)
            right.refresh(state, refresh, k.count)

        ahead = state["momentum"].lerp_(gradient, k.mix).lerp(gradient, k.mix)
        u = left.whiten(state, right.whiten(state, self._as_matrix(ahead, slot, members).mT).mT)
        if left.padding or right.padding:
            u = u[:, : slot.matrix[0], : slot.matrix[1]]
        u = u.div_(_norms(u).div_(UPDATE_RMS * slot.size**0.5)).reshape(gradient.shape)
        if stack.rows is None:
            state["direction"].copy_(u)
        else:
            state["direction"][stack.rows] = u[stack.rows].to(state["direction"].dtype)
        descend(slot.weight, u, k.lr, k.shrink)

    def direction(self, slot: Slot, k: Coefficients) -> Tensor:
        return slot.state["direction"].to(slot.state["momentum"].dtype)

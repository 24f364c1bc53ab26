"""The rule `shampoo`: KL-Shampoo (Lin et al. 2025) with Nesterov momentum, at Muon's fixed size of update."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.devices import exact_products, upload, upload_as
from lhopt_env.optim.rules.base import PLAIN, Context, Rule

# Larger blocks whiten better, and cost their size in time and memory per weight.
LARGEST_BLOCK = 128
# The weight of each gradient in the Gram matrices.
GRAM_MIX = 0.05
# Added to eigenvalues whose mean is 1, so that no direction is raised more than a hundredfold.
DAMPING = 1e-4
# In a block with more than this many times the mean of all blocks, the damping is lost to float32's rounding.
DOMINANT = 4
# Steps between new preconditioners early in a run. Thirty cost a tenth of the speed-up, and two gained nothing.
REFRESH_STEPS = 10
# As they settle, the interval grows to this share of the steps so far, up to the setting `refresh_steps`.
REFRESH_SHARE = 1 / 6
# The gradients that enter the Gram matrices in an interval, or up to twice as many.
GRAM_SAMPLES = 10
# Updates that get new preconditioners in any case, since the first Gram matrices change fast.
FIRST_REFRESHES = 4
UPDATE_RMS = 0.2
# The usual size of the momentum is averaged over this much longer a time than the momentum itself.
USUAL_MIX = 1 / 5
# A dead unit's state would decay into denormal numbers, on which a CPU's products are many times slower. So at each
# refresh, state below the first of these counts as zero, and so does an entry below the second of its Gram's mean.
NEGLIGIBLE, NEGLIGIBLE_SHARE = 1e-30, 1e-12
# A Gram matrix that has lost such entries may be indefinite. At this mean or more, the damping makes up for that.
SMALLEST_MEAN = 10 * LARGEST_BLOCK * NEGLIGIBLE / DAMPING


def inverse_root(matrices: Tensor) -> Tensor:
    """A^(-1/2) for `[blocks, size, size]` whose eigenvalues are at least `DAMPING`, and about 1 on average.

    This is the coupled Newton-Schulz iteration (Higham 1997), with each step stretched to suit the known range of
    eigenvalues. Unlike `eigh` it is all batched products, and cannot raise on one member's bad values.
    """
    y = matrices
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
    return z / scale.sqrt()


def _shrunk(grams: Tensor, noise: Tensor) -> Tensor:
    """Factors on `[stack, blocks, size, size]` that take away the share of the correlations which is chance.

    An estimated correlation has a variance of about `noise`, one over its samples (Schäfer and Strimmer 2005, after
    Ledoit and Wolf 2004). A thin matrix, such as a grid's, has so few that whitening would mostly amplify that error.
    """
    identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
    variances = grams.diagonal(dim1=2, dim2=3)
    scales, live = (variances + 1e-8).rsqrt(), (variances > 1e-8).to(grams.dtype).sum(2)[..., None, None]
    found = (grams * scales[..., None] * scales[..., None, :] * (1 - identity)).square().sum((2, 3), keepdim=True)
    return 1 - (noise * live * (live - 1) / (found + 1e-8)).clamp(max=1) * (1 - identity)


def _exact_inverse_root(grams: Tensor, means: Tensor, damping: Tensor) -> Tensor:
    """(gram / mean + damping)^(-1/2) for `[blocks, size, size]`, `[blocks]` and `[blocks, 1]`."""
    values, vectors = torch.linalg.eigh(grams / means[:, None, None])
    # Rounding can leave a Gram matrix with negative eigenvalues.
    return vectors * torch.maximum(values + damping, damping / 2).rsqrt()[:, None] @ vectors.mT


@cache
def _scalars(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Zero, and the least divisor. On a small matrix, making a tensor of a Python number costs as much as using it."""
    return torch.tensor([0, 1e-30], dtype=dtype, device=device).unbind()


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-30)


class Side(NamedTuple):
    """The rows, or the columns, of a matrix, in equal blocks that each have a Gram matrix and its inverse root.

    Both are kept as `[stack, blocks * size, size]`.
    """

    length: int
    blocks: int
    size: int
    shrinkage: float = 0.0
    """The setting of that name, over the vectors that one gradient adds to a Gram matrix."""

    @classmethod
    def of(cls, length: int, most_numbers: float, shrinkage: float) -> "Side":
        blocks = math.ceil(length / LARGEST_BLOCK)
        while blocks < length and 2 * blocks * math.ceil(length / blocks) ** 2 > most_numbers:
            blocks += 1
        return cls(length, blocks, math.ceil(length / blocks), shrinkage)

    @property
    def padding(self) -> int:
        return self.blocks * self.size - self.length

    def rows(self, x: Tensor) -> Tensor:
        """`[stack, length, other]` to `[stack * blocks, size, other]`."""
        return x if self.blocks == 1 else x.reshape(-1, self.size, x.shape[2])

    def columns(self, x: Tensor) -> Tensor:
        """`[stack, other, length]` to `[stack * blocks, other, size]`. It copies whole runs, unlike a transpose."""
        return x if self.blocks == 1 else x.unflatten(2, (self.blocks, self.size)).transpose(1, 2).flatten(0, 1)

    def from_left(self, root: Tensor, x: Tensor) -> Tensor:
        return torch.bmm(root, x) if self.blocks == 1 else torch.bmm(self.rows(root), self.rows(x)).view(x.shape)

    def from_right(self, root: Tensor, x: Tensor) -> Tensor:
        if self.blocks == 1:
            return torch.bmm(x, root)
        product = torch.bmm(self.columns(x), self.rows(root))
        return product.unflatten(0, (-1, self.blocks)).transpose(1, 2).reshape(x.shape)

    def root(self, gram: Tensor, count: Tensor) -> Tensor:
        blocks = gram.view(-1, self.blocks, self.size, self.size)
        mean = blocks.diagonal(dim1=2, dim2=3).mean((1, 2)).clamp_(min=SMALLEST_MEAN)
        blocks = blocks * (blocks.abs() > NEGLIGIBLE_SHARE * mean[:, None, None, None])
        # The first few gradients span few directions, and say nothing of the others.
        seen = count[..., None, None]
        if self.shrinkage:
            blocks = blocks * _shrunk(blocks / mean[:, None, None, None], self.shrinkage / seen.clamp(max=2 / GRAM_MIX))
        damping = torch.eye(self.size, dtype=gram.dtype, device=gram.device) * (DAMPING + 0.5 / seen**2)
        roots = inverse_root((blocks / mean[:, None, None, None] + damping).flatten(0, 1)).view(blocks.shape)
        if self.blocks > DOMINANT:
            shares = blocks.diagonal(dim1=2, dim2=3).mean(2) / mean[:, None]
            rows, places = (shares > DOMINANT).nonzero().unbind(1)
            if len(rows):
                wide = [each.cpu().double() for each in (blocks[rows, places], mean[rows], damping[rows, 0, 0, :1])]
                roots[rows, places] = _exact_inverse_root(*wide).to(roots.dtype).to(roots.device)
        return roots.view(gram.shape)


def _as_matrix(x: Tensor, left: Side, right: Side) -> Tensor:
    matrix = x.reshape(-1, left.length, right.length)
    return F.pad(matrix, (0, right.padding, 0, left.padding)) if left.padding or right.padding else matrix


def _estimate(left: Side, right: Side, gradient: Tensor, mix: Tensor, *state: Tensor) -> None:
    """Takes the gradient into the Gram matrices."""
    left_root, right_root, left_gram, right_gram = state
    g = _as_matrix(gradient, left, right)
    size, by_right, by_left = _norms(g), right.from_right(right_root, g), left.from_left(left_root, g)
    rows = left.rows(by_right.mul_(size / _norms(by_right)))
    columns = right.columns(by_left.mul_(size / _norms(by_left)))
    left_gram.lerp_(torch.bmm(rows, rows.mT).view(left_gram.shape), mix)
    right_gram.lerp_(torch.bmm(columns.mT, columns).view(right_gram.shape), mix)


def _precondition(left: Side, right: Side, ahead: Tensor, left_root: Tensor, right_root: Tensor) -> Tensor:
    u = left.from_left(left_root, right.from_right(right_root, _as_matrix(ahead, left, right)))
    return (u[:, : left.length, : right.length] if left.padding or right.padding else u).reshape(ahead.shape)


def _look_ahead(ahead: Tensor, momentum: Tensor, mix: Any) -> None:
    """Takes a gradient into the momentum, and turns it into the Nesterov momentum."""
    torch.lerp(momentum.lerp_(ahead, mix), ahead, mix, out=ahead)


@dataclass(frozen=True)
class Shampoo(Rule):
    """u = P N Q at an RMS of 0.2, where N is the Nesterov momentum.

    P and Q are the inverse roots of running means of (G Q)(G Q)' and (P G)'(P G), with G Q and P G scaled to the norm
    of G. Each side is thus estimated in the space that the other has whitened.
    """

    left: Side
    right: Side
    matrices: int
    refresh_steps: int
    fade_below: float

    @classmethod
    def of(cls, matrix: tuple[int, int], matrices: int, compact: bool, shrinkage: float, *options: Any) -> "Shampoo":
        """With `compact`, blocks shrink until they hold one number per weight."""
        most_numbers = math.prod(matrix) / 2 if compact else math.inf
        left, right = (Side.of(length, most_numbers, shrinkage / other) for length, other in (matrix, matrix[::-1]))
        return cls(left, right, matrices, *options)

    def extra_state(self) -> dict[str, tuple[int, ...]]:
        sides = {"left": self.left, "right": self.right}
        shapes = {name: (self.matrices * side.blocks * side.size, side.size) for name, side in sides.items()}
        state = {f"{name}_{part}": shape for name, shape in shapes.items() for part in ("gram", "root")}
        return {**state, "usual_norm": (self.matrices, 1)} if self.fade_below else {**state}

    def next_refresh(self, steps: np.ndarray, count: np.ndarray) -> np.ndarray:
        # Counting steps keeps a stack's members in time, however they accumulate.
        interval = np.clip(steps * REFRESH_SHARE // REFRESH_STEPS * REFRESH_STEPS, REFRESH_STEPS, self.refresh_steps)
        # Each shape has a phase of its own, so that no step pays for all.
        phase = (7 * self.left.length + 3 * self.right.length) % 11 % REFRESH_STEPS * (interval > REFRESH_STEPS)
        later = ((steps - phase) // REFRESH_STEPS) * REFRESH_STEPS + interval + phase
        return later * (count >= FIRST_REFRESHES)

    def _gram_mix(self, count: float) -> float:
        """The weight in the Gram matrices of the gradient of a parameter's `count`-th update."""
        spacing = max(REFRESH_STEPS, min(count * REFRESH_SHARE, self.refresh_steps)) // GRAM_SAMPLES
        return 0 if count == 0 or count % spacing else max(1 / count, GRAM_MIX * spacing**0.5)

    def for_one_matrix(self) -> "Shampoo":
        return replace(self, matrices=1)

    def changes(self, context: Context) -> tuple[str, ...]:
        moves = {
            "gram": any(map(self._gram_mix, context.counts)),
            "root": context.stale is not None or 1 in context.counts,
        }
        return tuple(name for name in self.extra_state() if moves.get(name.rpartition("_")[2], True))

    def direction(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> Tensor:
        k, kernels, stale, sides = context.k, context.kernels, context.stale, (self.left, self.right)
        tensors = [state["left_root"], state["right_root"], state["left_gram"], state["right_gram"]]
        ahead = each = gradient * k.scale
        if self.matrices > 1:
            each, *tensors = (tensor.unflatten(1, (self.matrices, -1)).flatten(0, 1) for tensor in (ahead, *tensors))
        if 1 in context.counts:
            # A run that has just begun has zero roots, and starts from the identity.
            for side, root in zip(sides, tensors, strict=False):
                diagonal = root.view(-1, side.size, side.size).diagonal(dim1=1, dim2=2)
                diagonal.add_(diagonal == 0)
        if any((mixes := {count: self._gram_mix(count) for count in set(context.counts)}).values()):
            mix = upload_as(np.repeat([*map(mixes.get, context.counts)], self.matrices)[:, None, None], each)
            kernels.across_members(_estimate, *sides, each, mix, *tensors)
        if stale is not None:
            count = upload_as(
                np.repeat(context.counts, self.matrices)[stale := np.repeat(stale, self.matrices), None], each
            )
            rows = upload(np.flatnonzero(stale), each.device)
            for tensor in (state["momentum"], *tensors[2:]):
                tensor.masked_fill_(tensor.abs() < NEGLIGIBLE, 0)
            with exact_products():
                for side, root, gram in zip(sides, tensors[:2], tensors[2:], strict=True):
                    # Which blocks dominate depends on their values, and a compiled function cannot branch on those.
                    runner = kernels if side.blocks <= DOMINANT else PLAIN
                    root.index_copy_(0, rows, runner.across_members(Side.root, side, gram.index_select(0, rows), count))
        kernels.along_rows(_look_ahead, ahead, state["momentum"], k.mix)
        u = kernels.across_members(_precondition, *sides, each, *tensors[:2])
        u = self._at_fixed_size(u, state, k.mix)
        return u if self.matrices == 1 else u.view(ahead.shape)

    def _at_fixed_size(self, u: Tensor, state: dict[str, Tensor], mix: Tensor) -> Tensor:
        """`[matrices, weights]`. At its full size, a momentum that is dying away would go on pushing for ever."""
        norm, (zero, least) = torch.linalg.vector_norm(u, dim=1, keepdim=True), _scalars(u.dtype, u.device)
        each = norm if self.matrices == 1 else norm.view(-1, self.matrices)
        if self.fade_below:
            usual = state["usual_norm"].squeeze(2)
            least = torch.add(least, usual.addcmul_(each - usual, mix, value=USUAL_MIX), alpha=self.fade_below)
        torch.maximum(each, least, out=each)
        return torch.addcdiv(zero, u, norm, value=UPDATE_RMS * u.shape[1] ** 0.5, out=u)

"""One side of a matrix under Shampoo: its Gram matrices, their inverse roots, and the product with those."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

# Larger blocks whiten better, and cost their size in time and memory per weight.
LARGEST_BLOCK = 128
# Added to eigenvalues whose mean is 1, so that no direction is raised more than a hundredfold.
DAMPING = 1e-4
# In a block with more than this many times the mean of all blocks, the damping is lost to float32's rounding.
DOMINANT = 4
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


def _exact_inverse_root(grams: Tensor, damping: Tensor) -> Tensor:
    """(gram + damping)^(-1/2) for `[blocks, size, size]` and `[blocks, 1]`."""
    values, vectors = torch.linalg.eigh(grams)
    # Rounding can leave a Gram matrix with negative eigenvalues.
    return vectors * torch.maximum(values + damping, damping / 2).rsqrt()[:, None] @ vectors.mT


def damping(count: Any) -> Any:
    """The first few gradients span few directions, and say nothing of the others."""
    return DAMPING + 0.5 / count**2


@dataclass(frozen=True)
class Side:
    """The rows, or the columns, of a matrix, in equal blocks that each have a Gram matrix and its inverse root.

    Both are kept as `[stack, blocks * size, size]`.
    """

    length: int
    blocks: int
    size: int

    @classmethod
    def of(cls, length: int, most_numbers: float) -> Self:
        blocks = math.ceil(length / LARGEST_BLOCK)
        while blocks < length and 2 * blocks * math.ceil(length / blocks) ** 2 > most_numbers:
            blocks += 1
        return cls(length, blocks, math.ceil(length / blocks))

    @cached_property
    def padding(self) -> int:
        return self.blocks * self.size - self.length

    def diagonal(self, kept: Tensor) -> Tensor:
        """`[stack, blocks, size]`, as a view."""
        return kept.view(-1, self.blocks, self.size, self.size).diagonal(dim1=2, dim2=3)

    def _in_blocks(self, x: Tensor) -> Tensor:
        """`[stack, other, length]` to `[stack * blocks, other, size]`. It copies whole runs, unlike a transpose."""
        return x if self.blocks == 1 else x.unflatten(2, (self.blocks, self.size)).transpose(1, 2).flatten(0, 1)

    def gram(self, x: Tensor) -> Tensor:
        """Of the rows of `[stack, other, length]`."""
        blocks = self._in_blocks(x)
        return torch.bmm(blocks.mT, blocks).view(len(x), -1, self.size)

    def whiten(self, root: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        """(x root)', from `[stack, other, length]` to `[stack, length, other]`. The other side's call turns it back."""
        if self.blocks == 1:
            return torch.bmm(root, x.mT, out=out)
        stack, other, _ = x.shape
        out = None if out is None else out.view(-1, self.size, other)
        return torch.bmm(root.view(-1, self.size, self.size), self._in_blocks(x).mT, out=out).view(stack, -1, other)

    def root(self, gram: Tensor, count: Tensor, noise: Any = None) -> Tensor:
        """After `[stack, 1]` updates. `noise` is that of `_shrunk`, for each matrix."""
        blocks, means = gram.view(-1, self.blocks, self.size, self.size), self.diagonal(gram).mean(2)
        mean = means.mean(1, keepdim=True).clamp_(min=SMALLEST_MEAN)
        blocks = blocks / mean[..., None, None]
        blocks = blocks * (blocks.abs() > NEGLIGIBLE_SHARE)
        if noise is not None:
            blocks = blocks * _shrunk(blocks, noise[..., None, None])
        added, identity = damping(count), torch.eye(self.size, dtype=gram.dtype, device=gram.device)
        roots = inverse_root((blocks + identity * added[..., None, None]).flatten(0, 1)).view(blocks.shape)
        if self.blocks > DOMINANT:
            rows, places = (means > DOMINANT * mean).nonzero().unbind(1)
            if len(rows):
                exact = _exact_inverse_root(blocks[rows, places].cpu().double(), added[rows].cpu().double())
                roots[rows, places] = exact.to(roots.dtype).to(roots.device)
        return roots.view(gram.shape)

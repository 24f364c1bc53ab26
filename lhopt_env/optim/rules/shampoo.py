"""The rule `shampoo`: KL-Shampoo (Lin et al. 2025) with Nesterov momentum, at Muon's fixed size of update."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.devices import exact_products, upload, upload_as
from lhopt_env.optim.rules.base import PLAIN, Context, Rule, Stack, look_ahead
from lhopt_env.optim.rules.sides import DAMPING, DOMINANT, NEGLIGIBLE, Side

__all__ = ["DAMPING", "Shampoo", "Side"]

# The weight of each gradient in the Gram matrices while they take every one, and how many they then remember.
GRAM_MIX, GRAM_MEMORY = 0.05, 40
# Steps between new preconditioners, at first and at most. Thirty at first cost a tenth of the speed-up.
REFRESH_STEPS, LONGEST_REFRESH = 10, 60
# As they settle, the interval grows to this share of the steps so far. Each takes about ten gradients into the Grams.
REFRESH_SHARE = 1 / 6
# Updates that get new preconditioners in any case, since the first Gram matrices change fast.
FIRST_REFRESHES = 4
# A matrix is wide if one gradient gives each block this many times its size in vectors.
WIDE = 3
# A sample costs twice what the preconditioning does, so a large model's wide matrices take one in so many steps.
WIDE_SPACING = 10
# Their Gram matrices remember the first of these shares of the run, and their preconditioners last for the second.
WIDE_MEMORY, WIDE_REFRESH_SHARE = 1 / 5, 1 / 2
UPDATE_RMS = 0.2
# The update shrinks with the momentum, once that is below this share of its usual size.
FADE_BELOW = 0.5
# That usual size is averaged over this much longer a time than the momentum itself.
USUAL_MIX = 1 / 5


@lru_cache
def gram_mix(count: float, cadence: int) -> float:
    rounds = min(count * REFRESH_SHARE, LONGEST_REFRESH) // REFRESH_STEPS
    spacing = max(min(cadence, count // FIRST_REFRESHES), rounds, 1)
    if count == 0 or count % spacing:
        return 0
    # Fewer samples must not mean older ones, while the gradients still change fast.
    recent = min(spacing / (WIDE_MEMORY * count), 1 / 2) if cadence > 1 else 0
    return max(1 / count, recent, GRAM_MIX * spacing**0.5)


def _padded(x: Tensor, left: Side, right: Side) -> Tensor:
    return F.pad(x, (0, right.padding, 0, left.padding)) if left.padding or right.padding else x


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)


def _estimate(left: Side, right: Side, gradient: Tensor, mix: Any, *state: Tensor) -> None:
    """Takes the gradient into the Gram matrices."""
    left_gram, left_root, right_gram, right_root = state
    g, size = _padded(gradient, left, right), _norms(gradient)
    for side, gram, y in (
        (left, left_gram, right.whiten(right_root, g)),
        (right, right_gram, left.whiten(left_root, g.mT)),
    ):
        gram.lerp_(side.gram(y.mul_(size / _norms(y).clamp_(min=1e-30))), mix)


def _precondition(left: Side, right: Side, x: Tensor, left_root: Tensor, right_root: Tensor) -> Tensor:
    """Replaces x by P x Q, and gives its norms."""
    if left.padding or right.padding:
        u = left.whiten(left_root, right.whiten(right_root, _padded(x, left, right)))
        x.copy_(u[:, : left.length, : right.length])
    else:
        left.whiten(left_root, right.whiten(right_root, x), out=x)
    return _norms(x)


@dataclass(frozen=True)
class Shampoo(Rule):
    """u = P N Q at an RMS of 0.2, where N is the Nesterov momentum.

    P and Q are the inverse roots of running means of (G Q)(G Q)' and (P G)'(P G), with G Q and P G scaled to the norm
    of G. Each side is thus estimated in the space that the other has whitened. G is the gradient, or N if the
    cadence skips gradients.
    """

    left: Side
    right: Side
    cadence: int = 1
    """The spacing of the gradients that the Grams take, early in a run."""

    @classmethod
    def of(cls, matrix: tuple[int, int], compact: bool, thrifty: bool) -> "Shampoo":
        """With `compact`, blocks hold at most one number per weight. `thrifty` lets a wide one sample less."""
        most_numbers = math.prod(matrix) / 2 if compact else math.inf
        left, right = (Side.of(length, most_numbers) for length in matrix)
        wide = min(right.length / left.size, left.length / right.size) >= WIDE
        return cls(left, right, WIDE_SPACING if thrifty and wide else 1)

    def extra_state(self) -> dict[str, tuple[int, ...]]:
        sides = {"left": self.left, "right": self.right}
        shapes = {name: (side.blocks * side.size, side.size) for name, side in sides.items()}
        state = {f"{name}_{part}": shape for name, shape in shapes.items() for part in ("gram", "root")}
        return {**state, "usual_norm": (1, 1)}

    def next_refresh(self, steps: np.ndarray, count: np.ndarray) -> np.ndarray:
        """The step from which preconditioners that are worked out now count as stale."""
        # Counting steps keeps a population's members in time, however they accumulate.
        share = REFRESH_SHARE if self.cadence == 1 else WIDE_REFRESH_SHARE
        rounds = np.minimum(np.maximum(steps * share // REFRESH_STEPS, 1), LONGEST_REFRESH // REFRESH_STEPS)
        return (steps // REFRESH_STEPS + rounds) * REFRESH_STEPS * (count >= FIRST_REFRESHES)

    def gram_mixes(self, context: Context) -> list[float]:
        """For each member, the weight of this update's sample in the Gram matrices."""
        return [gram_mix(count, self.cadence) for count in context.counts]

    def changes(self, context: Context) -> tuple[str, ...]:
        moves = {"gram": any(self.gram_mixes(context)), "root": context.stale is not None}
        return tuple(name for name in self.extra_state() if moves.get(name.rpartition("_")[2], True))

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        k, kernels, scale = context.k, context.kernels, context.k.scale
        sampled = any(mixes := self.gram_mixes(context))
        if sampled and self.cadence == 1:
            gradient, scale = torch.mul(gradient, scale, out=u), scale**0
            _update_grams(context, mixes)
        kernels.along_rows(look_ahead, u, state["momentum"], gradient, scale, k.mix)
        if sampled and self.cadence > 1:
            # A small batch's gradient has a low rank, so the skipped ones are needed too. The momentum holds them.
            _update_grams(context, mixes)
        if context.stale is not None:
            _flush(state["momentum"])
            refresh_roots(context, context.stale)
        norms = [
            kernels.across_members(_precondition, rule.left, rule.right, x, own["left_root"], own["right_root"])
            for rule, x, own in context.stacks
        ]
        # At its full size, a momentum that is dying away would go on pushing for ever.
        found = torch.cat(norms).view_as(usual := state["usual_norm"])
        factors = (
            torch.maximum(found, usual.lerp_(found, k.mix * USUAL_MIX) * FADE_BELOW).clamp_(min=1e-30).reciprocal_()
        )
        for stack, factor in zip(context.stacks, factors.view(-1, 1, 1).split(list(map(len, norms))), strict=True):
            stack.x.mul_(factor.mul_(UPDATE_RMS * math.sqrt(stack.rule.left.length * stack.rule.right.length)))


def _by_matrix(values: Any, stack: Stack) -> np.ndarray:
    """`[members]` to `[matrices]`."""
    return np.repeat(values, len(stack.x) // len(values))


def _update_grams(context: Context, mixes: list[float]) -> None:
    """From what the stacks hold."""
    for stack in context.stacks:
        rule, x, own = stack
        if 1 in context.counts:
            # A run that has just begun has zero roots, and starts from the identity.
            for side, root in ((rule.left, own["left_root"]), (rule.right, own["right_root"])):
                diagonal = side.diagonal(root)
                diagonal.add_(diagonal == 0)
        mix = mixes[0] if len(mixes) == 1 else upload_as(_by_matrix(mixes, stack)[:, None, None], x)
        state = (own["left_gram"], own["left_root"], own["right_gram"], own["right_root"])
        context.kernels.across_members(_estimate, rule.left, rule.right, x, mix, *state)


def _flush(state: Tensor) -> Tensor:
    return torch.hardshrink(state, NEGLIGIBLE, out=state)


def refresh_roots(context: Context, stale: np.ndarray) -> None:
    """Equal sides go together, whichever matrices they belong to, since a root takes some sixty operations."""
    alike: dict[Side, list[tuple[Tensor, Tensor, Tensor, np.ndarray]]] = {}
    for stack in context.stacks:
        rule, x, own = stack
        rows = np.flatnonzero(_by_matrix(stale, stack))
        index, counts = upload(rows, x.device), _by_matrix(context.counts, stack)[rows]
        for name, side, other in (("left", rule.left, rule.right), ("right", rule.right, rule.left)):
            # Each gradient that a Gram matrix remembers has added a vector for each line of the other side.
            numbers = np.stack([counts, 1 / (np.minimum(counts, GRAM_MEMORY) * other.length)])
            gram = _flush(own[f"{name}_gram"]).index_select(0, index)
            alike.setdefault(side, []).append((gram, own[f"{name}_root"], index, numbers))
    with exact_products():
        for side, parts in alike.items():
            grams, roots, indices, columns = zip(*parts, strict=True)
            count, noise = upload_as(np.concatenate(columns, 1)[..., None], grams[0])
            # Which blocks dominate depends on their values, and a compiled function cannot branch on those.
            kernels = context.kernels if side.blocks <= DOMINANT else PLAIN
            found = kernels.across_members(Side.root, side, torch.cat(grams), count, noise)
            for root, index, new in zip(roots, indices, found.split(list(map(len, grams))), strict=True):
                root.index_copy_(0, index, new)

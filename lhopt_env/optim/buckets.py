"""Parameters that lie side by side in flat tensors, so that one operation updates them all.

Each kind of bucket has one way to update, which is chosen when it is built.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import upload
from lhopt_env.observers.moves import move_products
from lhopt_env.observers.sums import DotProducts, dot_products
from lhopt_env.optim.flat_state import FlatState
from lhopt_env.optim.layout import CACHED_WEIGHTS, MOST_WEIGHTS, state_shapes
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules import adam
from lhopt_env.optim.rules.base import Coefficients, Context, Kernels, Rule, Stack

Momentum = Callable[["Bucket"], Tensor]


def chosen_members(rows: np.ndarray, like: Tensor) -> Tensor | None:
    """`[members, 1]` on that tensor's device, or `None` for all."""
    return None if all(rows.tolist()) else upload(rows, like.device)[:, None]


class Bucket:
    """For a single run. Its tensors are `[members, weights]`, and each `param.state` views them.

    Its parameters have had the same updates, so they differ in no coefficient but the rate and the decay. Whitening,
    and a decay that the user did not set, leave alone the *idle* weights, whose momentum is still exactly zero.
    """

    def __init__(
        self, params: Sequence[Param], rules: Sequence[Rule], indices: list[int], members: int, kernels: Kernels
    ) -> None:
        self.indices, self.params, self._members = indices, [params[index] for index in indices], members
        self.rules, first = [rules[index] for index in indices], self.params[0]
        self.rule, self.context = self.rules[0], Context(kernels, self.weights)
        self.size = sum(param.weight.numel() for param in self.params)
        self._spares_idle = not self.rule.elementwise or (first.role != "vector" and not first.exact_decay)
        self._sketches = any(param.stride > 1 for param in self.params)
        self._flat = FlatState([param.state for param in self.params])
        self.state, self.is_in_use = self._flat.tensors, self._flat.is_in_use
        shapes = [state_shapes(param, rule, members) for param, rule in zip(self.params, self.rules, strict=True)]
        for name in shapes[0]:
            own = [each[name] for each in shapes]
            self._flat.add(name, first.weight.new_zeros(members, sum(map(math.prod, own)) // members), own)
        alike = groupby(range(len(indices)), lambda place: (self.params[place].stacks_with, self.rules[place]))
        self._stacks = [list(places) for _, places in alike]
        self.stacks = [[indices[place] for place in places] for places in self._stacks]
        """The indices, in runs of one shape."""

    @property
    def room(self) -> int:
        """The numbers that it needs in the workspace."""
        return 2 * self.size

    def work_in(self, workspace: Tensor) -> None:
        """Makes, once, all the views that an update needs. Other buckets use the same memory in turn."""
        self.u, self._mask = workspace[: 2 * self.size].view(2, 1, self.size)
        self._directions, self._masks = self._by_param(self.u), self._by_param(self._mask)
        self._make_stacks()

    def _by_param(self, flat: Tensor) -> list[Tensor]:
        parts = flat.view(-1).split_with_sizes([param.weight.numel() for param in self.params])
        return [part.view(param.weight.shape) for part, param in zip(parts, self.params, strict=True)]

    def _make_stacks(self) -> None:
        if self.rule.elementwise or not self.rule.buffers or self.params[0].pieces > 1:
            return
        starts, stacks = dict.fromkeys(self.rule.extra_state(), 0), []
        for places, x in zip(self._stacks, self.by_stack(self.u), strict=True):
            rule, x, own = self.rules[places[0]], x.view(-1, *self.params[places[0]].matrix), {}
            for name, shape in rule.extra_state().items():
                start, starts[name] = starts[name], starts[name] + len(x) * math.prod(shape)
                own[name] = self.state[name].view(-1)[start : starts[name]].view(-1, *shape)
            self._flat.views.append(own)
            stacks.append(Stack(rule, x, own))
        self.context.stacks = stacks

    def read_coefficients(self, table: np.ndarray) -> None:
        self.context.k = Coefficients(*table[:, 0, self.indices[0]].tolist())

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        """Takes all of the run's gradients, and its `[coefficients, members, params]`."""
        self.read_coefficients(table)
        gradient = self.gradient(gradients) if len(self.params) == 1 else self.u
        if gradient is self.u:
            torch._foreach_copy_(self._directions, [gradients[index] for index in self.indices])  # type: ignore[misc]
        self.rule.direction(self.u, gradient, self.state, self.context)
        self.descend(table)

    def descend(self, table: np.ndarray) -> None:
        """w = w - lr (u + weight_decay w)."""
        if not self.rule.elementwise:
            self.state["direction"].copy_(self.sketch(self.u))
        torch.ne(self.state["momentum"], 0, out=self._mask) if self._spares_idle else self._mask.fill_(1)
        weights, k = [param.weight for param in self.params], Coefficients(*table[:, 0, self.indices].tolist())
        if any(decays := [-lr * decay for lr, decay in zip(k.lr, k.weight_decay, strict=True)]):
            if self.params[0].exact_decay:
                torch._foreach_mul_(weights, [1 + decay for decay in decays])
            else:
                torch._foreach_addcmul_(weights, weights, self._masks, decays)
        torch._foreach_addcmul_(weights, self._directions, self._masks, [-lr for lr in k.lr])

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """`[members, weights]` from a tensor for each of its parameters. It may be a view."""
        if len(self._stacks) > 1:
            torch._foreach_copy_(self._masks, list(tensors))
            return self._mask.clone()
        stacked = tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))
        return stacked.reshape(self._members, self.size // self._members)

    def weights(self) -> Tensor:
        return self.flatten([param.weight for param in self.params])

    def gradient(self, gradients: Gradients) -> Tensor:
        """Its parameters all have one, or none has."""
        return self.flatten([gradients[index] for index in self.indices])  # type: ignore[misc]

    def by_stack(self, flat: Tensor) -> list[Tensor]:
        """A flat tensor, or its sketch, as `[parameters * members, values]` for each of the `stacks`."""
        if len(self._stacks) == 1:
            rows = len(self.params) * self._members
            return [flat.view(rows, flat.numel() // rows)]
        firsts, whole = [self.params[places[0]] for places in self._stacks], flat.numel() == self.size
        widths = [first.size if whole else -(-first.size // first.stride) for first in firsts]
        parts = flat.split_with_sizes([len(each) * width for each, width in zip(self._stacks, widths, strict=True)], 1)
        return [part.view(len(places), -1) for part, places in zip(parts, self._stacks, strict=True)]

    def sketch(self, flat: Tensor) -> Tensor:
        """The values that the statistics read. They are gathered once, since a strided view misses the cache."""
        if not self._sketches:
            return flat
        parts = []
        for places, rows in zip(self._stacks, self.by_stack(flat), strict=True):
            shard, stride = self.params[places[0]].shard, self.params[places[0]].stride
            parts.append((shard.every(stride, rows) if shard and shard.pieces > 1 else rows[:, ::stride]).flatten())
        found = torch.cat(parts)
        return found.view(self._members, len(found) // self._members)

    def keep(self, gradients: Gradients, chosen: Tensor | None) -> None:
        """Keeps the gradient for the next sample: of the `chosen_members`."""
        previous = self.state["previous"]
        if gradients[self.indices[0]] is None:
            previous.zero_()
        else:
            now = self.sketch(self.gradient(gradients))
            previous.copy_(now if chosen is None else torch.where(chosen, now, previous))

    def five(self, gradients: Gradients, table: np.ndarray, momentum: Momentum) -> Sequence[Tensor]:
        """Sketches of what `Sums` calls g, p, m, u and w."""
        self.read_coefficients(table)
        if self.rule.elementwise:
            u = self.rule.last_direction({n: self.sketch(self.state[n]) for n in self.rule.buffers}, self.context)
        else:
            u = self.state["direction"]
        g, w = self.sketch(self.gradient(gradients)), self.sketch(self.weights())
        return g, self.state["previous"], momentum(self), u, w

    def dot_products(self, products: DotProducts, flats: Sequence[Tensor]) -> Tensor:
        """`[parameters * members, pairs]`."""
        by_stack = zip(*map(self.by_stack, flats), strict=True)
        return torch.cat([self.context.kernels.along_rows(products, *parts) for parts in by_stack])

    def sample(self, gradients: Gradients, table: np.ndarray, momentum: Momentum) -> Tensor | np.ndarray:
        """The `dot_products` of the `five`."""
        return self.dot_products(dot_products, self.five(gradients, table, momentum))

    def measure_move(self) -> Tensor | np.ndarray:
        """The `move_products` of this window."""
        now = self.sketch(self.weights())
        return self.dot_products(move_products, [now, now - self.state["start"], self.state["move"]])

    def begin_move(self, chosen: Tensor | None) -> None:
        """As a window opens, for the `chosen_members`."""
        start, move, now = self.state["start"], self.state["move"], self.sketch(self.weights())
        move.copy_(now - start if chosen is None else torch.where(chosen, now - start, move))
        start.copy_(now if chosen is None else torch.where(chosen, now, start))


class FusedBucket(Bucket):
    """Large tensors under Adam, for which torch's fused kernel needs half the passes over memory."""

    @property
    def room(self) -> int:
        """It takes this many weights at a time. On a CPU they then stay in the cache between its three passes."""
        return min(self.size, CACHED_WEIGHTS if self.params[0].weight.is_cpu else MOST_WEIGHTS)

    def work_in(self, workspace: Tensor) -> None:
        self.u = workspace[: self.room]

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        for index, param in zip(self.indices, self.params, strict=True):
            # The kernel walks its tensors' memory in step.
            weight, k = param.weight.contiguous(), Coefficients(*table[:, 0, index].tolist())
            four: list[Any] = [weight, gradients[index], param.state["momentum"], param.state["variance"]]
            for parts in zip(*(tensor.reshape(-1).split(len(self.u) or 1) for tensor in four), strict=True):
                self._fused(k, *parts)
            if weight is not param.weight:
                param.weight.copy_(weight)

    def _fused(self, k: Coefficients, weight: Tensor, gradient: Tensor, momentum: Tensor, variance: Tensor) -> None:
        # The kernel cannot mask its decay. Where the weights shrink afterwards, the update shrinks with them.
        scratch, later = self.u[: len(weight)], k.lr * k.weight_decay * self._spares_idle
        torch._fused_adamw_(
            [weight],
            # Its own scaling would overwrite the user's gradient.
            [torch.mul(gradient, k.scale, out=scratch)],
            [momentum],
            [variance],
            [],
            # At so late a step its own corrections are 1, and ours go into the rate and epsilon.
            [_late_step(weight.device)],
            lr=k.lr * k.adam_gain / (1 - later or 1),
            beta1=1 - k.mix,
            beta2=1 - k.mix_two,
            weight_decay=0 if later else k.weight_decay / k.adam_gain,
            eps=k.eps,
            amsgrad=False,
            maximize=False,
        )
        if later:
            weight.addcmul_(weight, torch.ne(momentum, 0, out=scratch), value=-later)


@cache
def _late_step(device: torch.device) -> Tensor:
    return torch.full((), 1e9, dtype=torch.float32, device=device)


class SparseBucket(Bucket):
    """One table under an elementwise rule. Only the rows that its sparse gradient has are updated."""

    room = 0

    def work_in(self, workspace: Tensor) -> None:
        pass

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        self.read_coefficients(table)
        (param,), k, gradient = self.params, self.context.k, gradients[self.indices[0]]
        assert gradient is not None
        rows, u = gradient.indices()[0], torch.empty_like(gradient.values())
        state = {name: param.state[name].index_select(0, rows) for name in self.rule.buffers}
        self.rule.direction(u, gradient.values(), state, self.context)
        moved = param.weight.index_select(0, rows).mul_(1 - k.lr * k.weight_decay).add_(u, alpha=-k.lr)
        param.weight.index_copy_(0, rows, moved)
        for name, buffer in state.items():
            param.state[name].index_copy_(0, rows, buffer)

    def keep(self, gradients: Gradients, chosen: Tensor | None) -> None:
        if (gradient := gradients[self.indices[0]]) is None:
            self.params[0].state.pop("previous", None)
        else:
            self.params[0].state["previous"] = gradient.clone()

    def five(self, gradients: Any, table: np.ndarray, momentum: Momentum) -> Sequence[Tensor]:
        """Of only the rows that either of the two steps touched."""
        self.read_coefficients(table)
        (param,), gradient = self.params, gradients[self.indices[0]]
        pair = [gradient, param.state["previous"].coalesce() if "previous" in param.state else gradient * 0]
        rows = torch.cat([each.indices()[0] for each in pair]).unique()
        state = {name: param.state[name].index_select(0, rows).flatten()[None] for name in self.rule.buffers}
        w = param.weight.index_select(0, rows)
        g, p = (torch.zeros_like(w).index_copy_(0, torch.searchsorted(rows, x.indices()[0]), x.values()) for x in pair)
        five = (g, p, state["momentum"], self.rule.last_direction(state, self.context), w)
        return [tensor.flatten()[None] for tensor in five]


class PopulationBucket(Bucket):
    """One parameter of every member."""

    @property
    def room(self) -> int:
        return self.size

    def work_in(self, workspace: Tensor) -> None:
        self.u = workspace[: self.room].view(self._members, self.size // self._members)
        self._make_stacks()

    def read_coefficients(self, table: np.ndarray) -> None:
        """The updater has written them to the tensors of `context.k`, for all buckets at once."""

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        (param,), k, along_rows = self.params, self.context.k, self.context.kernels.along_rows
        gradient, state = gradients[self.indices[0]], self.state
        masked = _descend_and_decay_all if param.exact_decay else _descend_masked
        descend = masked if self._spares_idle else _descend
        if type(self.rule) is adam.Adam:
            numbers = (k.lr, k.weight_decay, k.scale, k.mix, k.mix_two, k.eps, k.adam_gain)
            along_rows(_after_adam(descend), param.weight, state["momentum"], state["variance"], gradient, *numbers)
            return
        self.rule.direction(self.u, gradient, state, self.context)  # type: ignore[arg-type]
        if not self.rule.elementwise:
            along_rows(_keep, state["direction"], self.sketch(self.u), k.mix)
        along_rows(descend, param.weight, self.u, state["momentum"], k.lr, k.weight_decay)


@cache
def _after_adam(descend: Callable[..., None]) -> Callable[..., None]:
    """The direction and the descent as one function, which a compiled stack runs in one pass over memory."""

    def step(weight: Tensor, momentum: Tensor, variance: Tensor, gradient: Tensor, *numbers: Tensor) -> None:
        adam.take_gradient(u := gradient * 1, momentum, variance, gradient, *numbers[2:])
        descend(weight, u, momentum, *numbers[:2])

    return step


def _keep(kept: Tensor, u: Tensor, mix: Tensor) -> None:
    kept.copy_(torch.where(mix > 0, u, kept))


def _mask(momentum: Tensor) -> Tensor:
    """As floats, since a product with booleans is several times slower."""
    return momentum.sign().abs_()


def _descend(weight: Tensor, u: Tensor, momentum: Tensor, lr: Tensor, decay: Tensor) -> None:
    weight.addcmul_(u.addcmul(weight, decay), lr, value=-1)


def _descend_masked(weight: Tensor, u: Tensor, momentum: Tensor, lr: Tensor, decay: Tensor) -> None:
    weight.addcmul_(u.addcmul(weight, decay).mul_(_mask(momentum)), lr, value=-1)


def _descend_and_decay_all(weight: Tensor, u: Tensor, momentum: Tensor, lr: Tensor, decay: Tensor) -> None:
    _descend(weight, _mask(momentum).mul_(u), momentum, lr, decay)

"""Parameters of one shape and rule, stacked so that the number of tensor operations does not grow with the depth."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.shards import Shard
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.base import Coefficients, Context, Kernels, Rule
from lhopt_env.optim.stacks import StackedState

# A larger stack saves no more calls that matter, and its temporaries would add to the peak memory.
MOST_WEIGHTS = 2**22
# The statistics read a sketch of each tensor: every n-th weight. These many keep a cosine's error near 0.003.
SKETCH_OF_MODEL, SKETCH_OF_TENSOR = 100_000, 256
LONGEST_STRIDE = 41
SKETCHES = ("previous", "direction", "start", "move")


def sketch_stride(size: int, weights: int) -> int:
    """For a tensor of `size` in a model of so many `weights`."""
    stride = max(1, min(LONGEST_STRIDE, weights // SKETCH_OF_MODEL, size // SKETCH_OF_TENSOR))
    # A stride that shares a factor with the shape would meet only some of the columns.
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _other_shapes(param: Param, rule: Rule, members: int) -> dict[str, tuple[int, ...]]:
    """Of the state that is not shaped like the weights, over all ranks."""
    sketches = [name for name in SKETCHES if param.stride > 1 and name not in rule.buffers]
    extra = {name: (members, *shape) for name, shape in rule.extra_state().items()}
    return dict.fromkeys(sketches, (members, -(-param.size // param.stride))) | extra


def state_shard(param: Param, rule: Rule, name: str) -> Shard:
    """How a tensor of a sharded parameter's state is laid out."""
    assert param.shard is not None
    shape = _other_shapes(param, rule, 1).get(name)
    return param.shard if shape is None else param.shard.of_state(shape)


def state_shapes(param: Param, rule: Rule, members: int) -> dict[str, tuple[int, ...]]:
    """All that a bucket keeps for a parameter on this rank."""
    names = ["previous"] * (not param.sparse) + ["direction"] * (not rule.elementwise)
    names += ["start", "move"] * param.has_path
    others, shapes = _other_shapes(param, rule, members), {}
    for name in (*names, *rule.buffers, *rule.extra_state()):
        shapes[name] = others.get(name, tuple(param.weight.shape))
        if param.shard and name in others:
            shapes[name] = tuple(map(len, state_shard(param, rule, name).place))
    return shapes


def _descend(weight: Tensor, direction: Tensor, rate: Tensor, shrink: Tensor) -> None:
    weight.mul_(shrink).addcmul_(direction, rate, value=-1)


def _descend_masked(weight: Tensor, direction: Tensor, momentum: Tensor, *numbers: Tensor) -> None:
    rate, shrink, idle_shrink = numbers
    moved = torch.addcmul(weight * shrink, direction, rate, value=-1)
    weight.copy_(torch.where(momentum != 0, moved, weight * idle_shrink))


def _masks(params: Sequence[Param]) -> tuple[Tensor, ...]:
    masks = torch._foreach_sign([param.state["momentum"] for param in params])
    torch._foreach_abs_(masks)
    return masks


def decay_masked(params: Sequence[Param], numbers: np.ndarray, masks: tuple[Tensor, ...] = ()) -> None:
    """Of one member. It spares idle weights unless the user set the decay, which holds for all `params` or none."""
    (rates, decays, shrinks), weights = numbers[:3].tolist(), [param.weight for param in params]
    if params[0].weight_decay is not None:
        torch._foreach_mul_(weights, shrinks)
    else:
        factors = [-rate * decay for rate, decay in zip(rates, decays, strict=True)]
        torch._foreach_addcmul_(weights, weights, masks or _masks(params), factors)


def _keep(kept: Tensor, direction: Tensor, mix: Tensor) -> None:
    kept.copy_(torch.where(mix > 0, direction, kept))


class Bucket:
    """Its tensors are `[rows, ...]`, with the members of its first parameter first. Each `param.state` views them.

    Whitening, and a decay that the user did not set, must leave alone the *idle* weights, which have had no gradient.
    Their momentum is exactly zero.
    """

    def __init__(
        self, rule: Rule, params: Sequence[Param], indices: list[int], members: int, k: Coefficients, kernels: Kernels
    ) -> None:
        self.rule, self.indices, self.params = rule, indices, [params[index] for index in indices]
        self.rows, self._members, self._stride = len(indices) * members, members, self.params[0].stride
        self.context = Context(k, kernels, lambda: self.stack([param.weight for param in self.params]))
        first, extra = self.params[0], rule.extra_state()
        self._own_decay = first.weight_decay is not None
        decays = not self._own_decay and first.role != "vector"
        self.may_move_idle_weights = bool(rule.buffers) and not first.sparse and (decays or not rule.elementwise)
        self.masked = False
        """Whether this update has to spare idle weights."""
        self._stacked = StackedState([param.state for param in self.params])
        self.state, self.is_in_use = self._stacked.tensors, self._stacked.is_in_use
        for name, shape in state_shapes(first, rule, members).items():
            row = shape[1:] if name in extra else (math.prod(shape) // members,)
            self._stacked.add(name, first.weight.new_zeros(self.rows, *row), shape)

    def stack(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """`[rows, weights]` from a tensor for each of its parameters. It may be a view."""
        if len(tensors) == 1 and tensors[0] is not None:
            return tensors[0].reshape(self.rows, tensors[0].numel() // self.rows)
        zeros = torch.zeros_like(self.params[0].weight) if any(tensor is None for tensor in tensors) else None
        stacked = torch.stack([zeros if tensor is None else tensor for tensor in tensors])  # type: ignore[misc]
        return stacked.reshape(self.rows, stacked.numel() // self.rows)

    def own(self, gradients: Gradients) -> list[Tensor | None]:
        return [gradients[index] for index in self.indices]

    def sketch(self, stacked: Tensor) -> Tensor:
        if self._stride == 1:
            return stacked
        shard = self.params[0].shard
        return shard.every(self._stride, stacked) if shard and shard.pieces > 1 else stacked[:, :: self._stride]

    def direction(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """Takes its own gradients into the state, and gives `[rows, weights]` of u."""
        return self.rule.direction(self.stack(gradients), self.state, self.context)

    def _keep(self, direction: Tensor) -> None:
        """Notes u for the statistics, where the state cannot give it again."""
        if all(self.context.counts):
            self.state["direction"].copy_(self.sketch(direction))
        else:
            self.context.kernels.along_rows(_keep, self.state["direction"], self.sketch(direction), self.context.k.mix)

    def apply(self, direction: Tensor, numbers: np.ndarray) -> None:
        """w = shrink w - lr u. `numbers` is the coefficients on the host."""
        if not self.rule.elementwise:
            self._keep(direction)
        k, weights = self.context.k, [param.weight for param in self.params]
        if self.masked:
            self._apply_masked(direction, numbers)
            return
        if self._members > 1:
            self.context.kernels.along_rows(_descend, weights[0], direction, k.lr, k.shrink)
            return
        rates, _, shrinks = numbers[:3].tolist()
        if len(weights) == 1:
            # Unlike `mul_`, this makes no tensor of its number.
            weights[0].add_(weights[0], alpha=shrinks[0] - 1).add_(direction.view(weights[0].shape), alpha=-rates[0])
            return
        if len(set(rates)) > 1:
            direction, rates = direction * k.lr, [1]
        torch._foreach_mul_(weights, shrinks)
        torch._foreach_add_(weights, self._unstack(direction), alpha=-rates[0])

    def _apply_masked(self, direction: Tensor, numbers: np.ndarray) -> None:
        k, weights = self.context.k, [param.weight for param in self.params]
        if self._members > 1:
            idle_shrink = k.shrink if self._own_decay else torch.ones_like(k.shrink)
            tensors = (weights[0], direction, self.state["momentum"], k.lr, k.shrink, idle_shrink)
            self.context.kernels.along_rows(_descend_masked, *tensors)
            return
        masks = _masks(self.params)
        decay_masked(self.params, numbers, masks)
        torch._foreach_addcmul_(weights, self._unstack(direction), masks, (-numbers[0]).tolist())

    def _unstack(self, stacked: Tensor) -> tuple[Tensor, ...]:
        shape = self.params[0].weight.shape
        return (stacked.view(shape),) if self.rows == 1 else stacked.view(self.rows, *shape).unbind()

    def update_rows(self, gradient: Tensor) -> None:
        """Updates only those rows of a table that its sparse gradient has, by an elementwise rule."""
        param, k, rows = self.params[0], self.context.k, gradient.indices()[0]
        weight, *buffers = (t.index_select(0, rows) for t in (param.weight, *map(param.state.get, self.rule.buffers)))  # type: ignore[union-attr]
        state = {name: buffer.view(1, buffer.numel()) for name, buffer in zip(self.rule.buffers, buffers, strict=True)}
        flat = weight.view(1, weight.numel())
        _descend(flat, self.rule.direction(gradient.values().reshape(flat.shape), state, self.context), k.lr, k.shrink)
        param.weight.index_copy_(0, rows, weight)
        for name, buffer in zip(self.rule.buffers, buffers, strict=True):
            param.state[name].index_copy_(0, rows, buffer)

    def last_direction(self) -> Tensor:
        """A sketch of u of the last update."""
        if not self.rule.elementwise:
            return self.state["direction"]
        return self.rule.last_direction({n: self.sketch(self.state[n]) for n in self.rule.buffers}, self.context)


def in_stacks(params: Sequence[Param], kinds: Mapping[int, Hashable]) -> list[list[int]]:
    """The indices of `kinds`, in lists of one kind that are small enough to stack."""
    groups: dict[Hashable, list[list[int]]] = {}
    for index, kind in kinds.items():
        lists = groups.setdefault(kind, [[]])
        if lists[-1] and (len(lists[-1]) + 1) * params[index].size > MOST_WEIGHTS:
            lists.append([])
        lists[-1].append(index)
    return [indices for lists in groups.values() for indices in lists]


def group(params: Sequence[Param], rules: Sequence[Rule], chosen: Sequence[int], members: int) -> list[list[int]]:
    """The `chosen` indices, in lists that can share a bucket."""
    kinds: dict[int, Hashable] = {}
    for index in chosen:
        param, weight = params[index], params[index].weight
        alone = members > 1 or param.sparse or (param.shard is not None and param.matrices > 1)
        shape = param.shard.layout if param.shard else weight.shape
        decay = (param.weight_decay is None, param.role == "vector")
        kinds[index] = index if alone else (rules[index], shape, param.matrices, weight.dtype, weight.device, decay)
    return in_stacks(params, kinds)

"""Sorts the parameters into buckets, and again whenever they, their state or their gradients change in kind."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lhopt_env.devices import upload_as
from lhopt_env.observers.ranks import Ranks
from lhopt_env.optim.buckets import Bucket, FusedBucket, PopulationBucket, SparseBucket
from lhopt_env.optim.distributed.division import divide
from lhopt_env.optim.layout import CACHED_WEIGHTS, MOST_WEIGHTS, in_buckets
from lhopt_env.optim.native.bucket import NativeBucket
from lhopt_env.optim.params import Param, trainable_size
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Coefficients, Kernels, Rule
from lhopt_env.optim.rules.sgd import PlainSgd
from lhopt_env.optim.rules.shampoo import Shampoo

# From this size on, a call of the fused kernel for one tensor costs less than a bucket's further passes over it.
LARGE_TENSOR = 2**15
# In a larger model torch's threads and blocked products gain more than compiled code saves in calls.
SMALL_MODEL = 200_000


def is_small(params: Sequence[Param], members: int) -> bool:
    return members == 1 and trainable_size(params) < SMALL_MODEL


def kind_of(param: Param, rule: Rule, members: int, small: bool, shared: bool, history: float) -> tuple[Any, ...]:
    """Parameters of one kind can share a bucket, whose class comes first. The run may be `shared` among ranks."""
    weight, divided = param.weight, shared and not rule.elementwise
    alone = id(param), weight.dtype, param.exact_decay
    if members > 1:
        return PopulationBucket, alone
    if param.sparse:
        return SparseBucket, alone
    way = Bucket
    if small and param.trainable and not (param.shard or divided) and NativeBucket.takes(param, rule):
        way = NativeBucket
    elif rule == Adam() and param.size >= LARGE_TENSOR and (weight.is_cpu or weight.is_cuda):
        way = FusedBucket
    fills_cache, sharded_stack = weight.is_cpu and param.size >= CACHED_WEIGHTS, param.shard and param.matrices > 1
    if fills_cache or sharded_stack or rule == PlainSgd():
        return way, alone
    # A shard, and another rank's share of the work, are each of one shape.
    shape = (param.stacks_with, rule) if way is FusedBucket or param.shard or divided else None
    decay, cadence = (param.exact_decay, param.role == "vector"), isinstance(rule, Shampoo) and rule.cadence
    return way, type(rule), cadence, shape, weight.dtype, weight.device, decay, history


class Grouping:
    """The buckets of the parameters that have `kinds`, and the memory that they work in."""

    def __init__(
        self,
        params: Sequence[Param],
        rules: Sequence[Rule],
        kinds: dict[int, Any],
        members: int,
        kernels: Kernels,
        ranks: Ranks | None,
    ) -> None:
        self.kinds, by_shape = kinds, sorted(kinds, key=lambda index: params[index].stacks_with[:2])
        groups = in_buckets(params, {index: kinds[index] for index in by_shape})
        self.buckets: list[Bucket] = [kinds[own[0]][0](params, rules, own, members, kernels) for own in groups]
        self.division = divide(self.buckets, ranks, any(param.shard for param in params))
        self.undivided = [each for each in self.buckets if not (self.division and each in self.division.buckets)]
        self._transient = self._make_workspaces()
        self._columns = None
        if members > 1:
            self._columns = params[0].weight.new_zeros(len(params), len(Coefficients._fields), members, 1)
            for bucket in self.buckets:
                bucket.context.k = Coefficients(*self._columns[bucket.indices[0]])

    def _make_workspaces(self) -> list[tuple[Tensor, int]]:
        """One for each device and precision. Returns those of very large tensors, which hold no memory for now."""
        places, transient = dict[tuple[Hashable, ...], list[Bucket]](), []
        for bucket in self.buckets:
            weight = bucket.params[0].weight
            places.setdefault((weight.dtype, weight.device, bucket.room > 2 * MOST_WEIGHTS), []).append(bucket)
        for (*_, very_large), buckets in places.items():
            workspace = buckets[0].params[0].weight.new_empty(max(bucket.room for bucket in buckets))
            for bucket in buckets:
                bucket.work_in(workspace)
            if very_large:
                transient.append((workspace, workspace.nbytes))
                workspace.untyped_storage().resize_(0)
        return transient

    def hold_memory(self, wanted: bool) -> None:
        """Around an update."""
        for workspace, size in self._transient:
            workspace.untyped_storage().resize_(size * wanted)

    def upload(self, table: np.ndarray) -> None:
        """Gives a population's buckets their `[coefficients, members, params]`, in one transfer."""
        if self._columns is not None:
            self._columns.copy_(upload_as(table.transpose(2, 0, 1)[..., None], self._columns))

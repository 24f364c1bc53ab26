"""Divides the matrices among the ranks, so that each is preconditioned once.

A matrix has an owner only for the work. Its state stays laid out as its weights are: whole on every rank under DDP,
and in pieces where they are sharded. A checkpoint thus needs no collective, and loads in any layout.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.ranks import Ranks
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.layout import state_shard
from lhopt_env.optim.params import Gradients
from lhopt_env.optim.rules.base import Stack

# A round ends once each rank has this many weights to work on. Longer ones need fewer collectives and more memory.
ENOUGH_WORK = 2**21
# Or once its directions take this many on each rank, which bounds the memory where there are very many ranks.
MOST_HELD = 2**28

Tensors = dict[str, Tensor]
"""A bucket's or a job's state by name, with its "gradient" and its direction "u"."""


class Job(NamedTuple):
    """Some of a bucket's matrices."""

    bucket: Bucket
    first: int
    last: int
    owner: int
    """Its place among the ranks that share the bucket's work."""


def _count(bucket: Bucket) -> int:
    return len(bucket.params) * bucket.params[0].matrices


def _results(bucket: Bucket) -> tuple[str, ...]:
    return ("u", *bucket.rule.changes(bucket.context))


def _work(job: Job, tensors: Tensors) -> Tensors:
    """Runs the rule on a job's whole matrices. It may overwrite `tensors`."""
    rule, u = job.bucket.rule, torch.empty_like(tensors["gradient"]).view(1, -1)
    extra = {name: tensors[name].view(-1, *shape) for name, shape in rule.extra_state().items()}
    stack = Stack(rule, u.view(-1, *job.bucket.params[0].matrix), extra)
    state = {name: tensor.view(1, -1) for name, tensor in tensors.items()}
    rule.direction(u, state["gradient"], state, replace(job.bucket.context, stacks=[stack]))
    return state | {"u": u}


class Division:
    """Takes the `buckets` in rounds. In each, owners collect their matrices, work on them and spread the results."""

    def __init__(self, buckets: Sequence[Bucket], ranks: Ranks) -> None:
        self.buckets, self._ranks = set(buckets), ranks
        kinds: dict[object, list[Bucket]] = {}
        # Largest first, so that the small ones fill the gaps.
        for bucket in sorted(buckets, key=lambda each: -each.params[0].size // each.params[0].matrices):
            weight = bucket.params[0].weight
            kinds.setdefault((weight.dtype, weight.device, self._workers(bucket)), []).append(bucket)
        self._rounds = [jobs for kind in kinds.values() for jobs in self._plan(kind)]

    def _plan(self, buckets: list[Bucket]) -> Iterator[list[Job]]:
        jobs: list[Job] = []
        for bucket in buckets:
            if not jobs:
                loads, held = [(0, owner) for owner in range(self._workers(bucket))], 0
            param, owners, first = bucket.params[0], Counter[int](), 0
            for _ in range(_count(bucket)):
                load, owner = loads[0]
                heapq.heapreplace(loads, (load + param.size // param.matrices, owner))
                owners[owner] += 1
            jobs += [Job(bucket, first, first := first + count, owner) for owner, count in owners.items()]
            held += len(bucket.params) * param.size // param.pieces
            if loads[0][0] >= ENOUGH_WORK or held >= MOST_HELD or bucket is buckets[-1]:
                yield jobs
                jobs = []

    def update(self, gradients: Gradients, table: np.ndarray) -> None:
        """`Bucket.update` for each bucket that moves. All ranks must call."""
        for planned in self._rounds:
            if not (jobs := [job for job in planned if any(job.bucket.context.counts)]):
                continue
            held = {}
            for bucket in dict.fromkeys(job.bucket for job in jobs):
                bucket.read_coefficients(table)
                gradient = bucket.gradient(gradients)
                held[bucket] = bucket.state | {"gradient": gradient, "u": torch.empty_like(gradient)}
            self._spread(jobs, {job: _work(job, whole) for job, whole in self._collect(jobs, held).items()}, held)
            for bucket, tensors in held.items():
                bucket.rule.follow(tensors["gradient"], bucket.state, bucket.context)
                bucket.u.copy_(tensors["u"])
                bucket.descend(table)

    def _workers(self, bucket: Bucket) -> int:
        raise NotImplementedError

    def _collect(self, jobs: list[Job], held: dict[Bucket, Tensors]) -> dict[Job, Tensors]:
        """What the rule reads, for this rank's jobs."""
        raise NotImplementedError

    def _spread(self, jobs: list[Job], done: dict[Job, Tensors], held: dict[Bucket, Tensors]) -> None:
        """Writes each job's `_results` into what every rank holds."""
        raise NotImplementedError


class AmongReplicas(Division):
    """Under DDP an owner has all that it needs, and every rank needs all of the results."""

    def _workers(self, bucket: Bucket) -> int:
        return self._ranks.size

    def _part(self, job: Job, tensor: Tensor) -> Tensor:
        return tensor.view(_count(job.bucket), -1)[job.first : job.last]

    def _collect(self, jobs: list[Job], held: dict[Bucket, Tensors]) -> dict[Job, Tensors]:
        collected = {}
        for job in (job for job in jobs if job.owner == self._ranks.rank):
            rule, tensors = job.bucket.rule, held[job.bucket]
            # Every rank moves the buffers by the same operations in `follow`, so that they stay equal bit for bit.
            copies = {name: self._part(job, tensors[name]).clone() for name in rule.buffers}
            collected[job] = copies | {
                name: self._part(job, tensors[name]) for name in ("gradient", *rule.extra_state())
            }
        return collected

    def _spread(self, jobs: list[Job], done: dict[Job, Tensors], held: dict[Bucket, Tensors]) -> None:
        by_owner: dict[int, list[Tensor]] = {}
        for job in jobs:
            parts = [self._part(job, held[job.bucket][name]) for name in _results(job.bucket)]
            by_owner.setdefault(job.owner, []).extend(parts)
            if job in done:
                parts[0].copy_(done[job]["u"].view_as(parts[0]))
        self._ranks.share(by_owner)


class AmongShards(Division):
    """An owner is sent the pieces of its matrices, and sends pieces back. Replicas of a sharded model each do this."""

    def __init__(self, buckets: Sequence[Bucket], ranks: Ranks) -> None:
        super().__init__(buckets, ranks)
        shards = {
            (bucket, name): state_shard(bucket.params[0], bucket.rule, name)
            for bucket in buckets
            for name in ("gradient", "u", *bucket.rule.buffers, *bucket.rule.extra_state())
        }
        everyone = ranks.gather([shard.place for shard in shards.values()])
        self._peers = {bucket: shards[bucket, "u"].peers for bucket in buckets}
        # Each tensor's whole shape and each peer's piece of it, with the matrices along the first axis.
        self._shapes: dict[tuple[Bucket, str], tuple[int, ...]] = {}
        self._places: dict[tuple[Bucket, str], dict[int, tuple[range, ...]]] = {}
        for index, ((bucket, name), shard) in enumerate(shards.items()):
            rows = (len(bucket.params),) if bucket.params[0].matrices == 1 else ()
            start = int(name in bucket.rule.extra_state())
            self._shapes[bucket, name] = (*rows, *shard.shape[start:])
            places = {peer: (*map(range, rows), *everyone[peer][index][start:]) for peer in self._peers[bucket]}
            self._places[bucket, name] = places

    def _workers(self, bucket: Bucket) -> int:
        return bucket.params[0].pieces

    def _span(self, job: Job, name: str) -> range:
        """The job's stretch of a tensor's first axis."""
        unit = self._shapes[job.bucket, name][0] // _count(job.bucket)
        return range(job.first * unit, job.last * unit)

    def _in_piece(self, job: Job, name: str, piece: Tensor) -> Tensor:
        """What this rank holds of a job's tensor."""
        place, span = self._places[job.bucket, name][self._ranks.rank], self._span(job, name)
        return piece.view(*map(len, place))[_overlap(span, place[0])]

    def _in_whole(self, job: Job, name: str, whole: Tensor) -> Iterator[tuple[int, Tensor]]:
        """What each peer holds of the owner's tensor."""
        span = self._span(job, name)
        whole = whole.reshape(len(span), *self._shapes[job.bucket, name][1:])
        for peer, (first, *others) in self._places[job.bucket, name].items():
            yield peer, whole[(_overlap(first, span), *(slice(each.start, each.stop) for each in others))]

    def _collect(self, jobs: list[Job], held: dict[Bucket, Tensors]) -> dict[Job, Tensors]:
        collected: dict[Job, Tensors] = {}
        sent, received = [], list[tuple[int, Tensor]]()
        for job in jobs:
            rule, owner = job.bucket.rule, self._peers[job.bucket][job.owner]
            for name in ("gradient", *rule.buffers, *rule.extra_state()):
                piece = held[job.bucket][name]
                sent.append((owner, self._in_piece(job, name, piece)))
                if owner == self._ranks.rank:
                    whole = piece.new_empty(len(self._span(job, name)), *self._shapes[job.bucket, name][1:])
                    collected.setdefault(job, {})[name] = whole
                    received += self._in_whole(job, name, whole)
        self._ranks.exchange(sent, received)
        return collected

    def _spread(self, jobs: list[Job], done: dict[Job, Tensors], held: dict[Bucket, Tensors]) -> None:
        sent, received = list[tuple[int, Tensor]](), []
        for job in jobs:
            for name in _results(job.bucket):
                received.append((self._peers[job.bucket][job.owner], self._in_piece(job, name, held[job.bucket][name])))
                if job in done:
                    sent += self._in_whole(job, name, done[job][name])
        self._ranks.exchange(sent, received)


def _overlap(other: range, own: range) -> slice:
    """Where `other` lies in a tensor that holds the stretch `own`."""
    return slice(max(other.start - own.start, 0), max(other.stop - own.start, 0))


def divide(buckets: Sequence[Bucket], ranks: Ranks | None, sharded: bool) -> Division | None:
    """For those buckets whose rule needs whole matrices, if other ranks can share their work."""
    chosen = [bucket for bucket in buckets if bucket.rule.buffers and not bucket.rule.elementwise]
    if ranks is None or ranks.size == 1 or not chosen:
        return None
    if sharded:
        return AmongShards([bucket for bucket in chosen if bucket.params[0].pieces > 1], ranks)
    return AmongReplicas(chosen, ranks)

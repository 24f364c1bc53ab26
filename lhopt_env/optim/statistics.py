"""Feeds the sampler from the optimiser's buckets, and makes the observation."""

from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.devices import upload
from lhopt_env.observers.activations import Activations
from lhopt_env.observers.moves import Moves, random_walk
from lhopt_env.observers.sampler import SIZE, UU, Sample, Sampler
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio
from lhopt_env.observers.summaries import KINDS, Summaries
from lhopt_env.observers.sums import Sums, dot_products, optional_sums
from lhopt_env.observers.trackers import Snapshot
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.clipping import Clipper
from lhopt_env.optim.control.hyperparameters import Hyperparameters
from lhopt_env.optim.layout import sketch_stride
from lhopt_env.optim.params import SMALLEST_TABLE, USUAL_RMS, Gradients, Param, membership, trainable_size, typical
from lhopt_env.optim.paths import Paths
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.updater import Updater
from lhopt_env.policy.settings import ROLES, observation_layout, summary_fields

_GG, _MM, _GM = map(Sums._fields.index, ("gg", "mm", "gm"))
# The first hidden matrix counts as if its weights were at most this many times as large as the others'.
LARGEST_INPUT = 4
# The weight that earlier samples keep at each decision. More is smoother, and slower to react.
MEMORY = 0.5


class PairState(State):
    paired: np.ndarray = entry()
    """Whether the last step's gradient was kept."""
    previous_norm: np.ndarray = entry()


class Statistics:
    """A sample takes two valid steps in a row: the first gradient is kept, and the second is measured against it."""

    def __init__(
        self,
        params: Sequence[Param],
        members: int,
        settings: OptimSettings,
        model: nn.Module | None,
        shards: Shards | None,
    ) -> None:
        self._params, self._members, self._settings, self._needs = params, members, settings, settings.needs
        self.layout, kinds = observation_layout(settings), [kind for kind in KINDS if kind in settings.needs]
        if kinds and shards is not None:
            raise ValueError(
                f"The tracker {kinds[0]!r} has quantiles, which do not add up over the shards of a parameter. "
                "Leave it out of `observers`."
            )
        for param in params:
            param.stride = 1 if kinds else sketch_stride(param.size, trainable_size(params))
        self._scopes = np.stack([membership(params, scope) for scope in settings.scopes], axis=1).astype(float)
        self.paths = Paths(params, members, "moves" in settings.needs, shards)
        self._usual_rms = np.array([param.usual_rms for param in params])
        self._role_sizes = np.array([membership(params, role) * [param.size for param in params] for role in ROLES])
        sizes = [param.size for param in params]
        self.sampler = Sampler(sizes, members, self._needs, shards)
        self.summaries = Summaries(members, kinds, self._scopes, summary_fields(settings), settings.summaries)
        self.state = PairState(members)
        self.activations = None
        if "activations" in kinds:
            if model is None:
                raise ValueError("The tracker 'activations' needs the model itself, not only its parameters.")
            owners = {param.module for param in params if param.names}
            self.activations = Activations({path: model.get_submodule(path) for path in owners})

    def keep(self, buckets: Sequence[Bucket], gradients: Gradients, rows: np.ndarray, norms: np.ndarray) -> None:
        """Keeps the gradients of `rows` for the next sample."""
        chosen = None if rows.all() else upload(rows, self._params[0].weight.device)[:, None]
        for bucket in buckets:
            first, gradient = bucket.params[0], gradients[bucket.indices[0]]
            if gradient is None:
                first.state.pop("previous", None) if first.sparse else bucket.state["previous"].zero_()
            elif first.sparse:
                first.state["previous"] = gradient.clone()
            else:
                previous, now = bucket.state["previous"], bucket.sketch(bucket.gradient(gradients))
                previous.copy_(now if chosen is None else torch.where(chosen, now, previous))
        self.state.paired[rows], self.state.previous_norm[rows] = 1, norms[rows]

    def _sample(self, bucket: Bucket, five: Sequence[Tensor]) -> Sample:
        params, threshold = bucket.params, self._settings.variance_threshold
        sums = bucket.dot_products(dot_products, five)
        if not self._needs.isdisjoint(Sums._fields):
            by_stack = zip(*map(bucket.by_stack, five), strict=True)
            more = [torch.cat(optional_sums(parts, self._needs, threshold), 1) for parts in by_stack]
            sums = torch.cat([sums, torch.cat(more)], 1)
        if params[0].sparse:
            return Sample(bucket.indices, sums, [five[0].numel()], [1])
        return Sample(bucket.indices, sums, [param.size for param in params], [param.sketch_scale for param in params])

    def sample(
        self, updater: Updater, clipper: Clipper, gradients: Gradients, rows: np.ndarray, norms: np.ndarray
    ) -> None:
        """Adds this step to the statistics of `rows`, before the gradients are used."""
        updater.ready_for_sample(clipper)
        present = [bucket for bucket in updater.buckets if gradients[bucket.indices[0]] is not None]
        tensors: Iterable[Any] = ((bucket, _five(updater, bucket, gradients)) for bucket in present)
        # Summaries need every tensor at once, and the sums only one bucket's.
        tensors = list(tensors) if self.summaries.kinds else tensors
        sums = self.sampler.measure(starmap(self._sample, tensors))
        # Correcting the two sums spares a pass over the momentum.
        correction = np.maximum(updater.state.correction, 1e-4) / clipper.unit[:, None]
        sums[..., _MM] /= correction**2
        sums[..., _GM] /= correction
        # A spike counts as if it were four times the running norm, so that it cannot drown the other samples.
        largest = np.maximum(np.maximum(norms, self.state.previous_norm), 1e-100)
        rows = rows & np.isfinite(sums).all((1, 2))
        self.sampler.add(
            sums, np.where(clipper.state.correction, np.maximum(clipper.running_norm, largest / 4), largest), rows
        )
        self.paths.state.samples += rows
        if self.summaries.kinds:
            self._summarise(tensors, rows)

    def _summarise(self, sampled: Iterable[tuple[Bucket, Sequence[Tensor]]], rows: np.ndarray) -> None:
        outputs = self.activations.take() if self.activations else {}
        tensors: dict[str, dict[int, Tensor]] = {kind: {} for kind in KINDS}
        for bucket, (g, _, _, u, w) in sampled:
            for kind, flat in zip(KINDS, (w, u, g), strict=False):
                own = (part for stack in bucket.by_stack(flat) for part in stack.split(self._members))
                tensors[kind].update(zip(bucket.indices, own, strict=True))
            for index, param in zip(bucket.indices, bucket.params, strict=True):
                if param.names and param.module in outputs:
                    tensors["activations"][index] = outputs[param.module]
        self.summaries.add(tensors, rows)

    def record_activations(self, wanted: bool) -> None:
        """Whether the next forward pass belongs to a sample."""
        if self.activations is not None:
            self.activations.take()
            self.activations.recording = wanted

    def next_window(self, rows: np.ndarray) -> None:
        self.sampler.forget(rows, MEMORY)
        self.paths.state.samples[rows] *= MEMORY
        self.summaries.next_window(rows)

    def _moves(self, hyper: Hyperparameters, updater: Updater, schedule: np.ndarray) -> np.ndarray:
        """`[members, params, fields of Moves]`, after a window whose mean base schedule was `schedule`."""
        products, sums = self.paths.measure(updater.buckets), self.sampler.state.sums
        sizes = self._role_sizes.sum(0) * (updater.state.count > 0)
        # A sample of a sparse table holds all of its update, and few of its weights.
        sparse = [param.sparse for param in self._params]
        samples = np.where(sparse, self.paths.state.samples[:, None], ratio(sums[..., SIZE], sizes))
        step = (hyper.applied_rates * schedule[:, None]) ** 2 * ratio(sums[..., UU], samples)
        walk = step * random_walk(updater.state.count - hyper.rows.state.updates, 1 - hyper.values["momentum"])
        others = (walk * (products[..., 1] > 0), sizes * hyper.values["lr"] ** 2, sizes * self._usual_rms**2)
        return np.concatenate([products, np.stack(others, axis=2)], axis=2)

    def moving(self, hyper: Hyperparameters, updater: Updater) -> np.ndarray:
        """`[members, params]`: which were updated in this window, and have shown a sample that they move."""
        return (updater.state.count > hyper.rows.state.updates) & (self.sampler.state.sums[..., UU] > 0)

    def observe(
        self, hyper: Hyperparameters, updater: Updater, schedule: np.ndarray, run: dict[str, np.ndarray]
    ) -> np.ndarray:
        """`[members, entries]`."""
        settings, sampler, scopes, added_ww = self._settings, self.sampler, self._scopes, np.zeros(1)
        sums = sampler.state.sums
        if settings.fallback_roles:
            roles = (self._role_sizes > 0) & sampler.sampled.any(0)
            leading = roles[roles.any(1).argmax()]
            scopes = np.where(np.array(settings.scopes) == "hidden", leading[:, None], scopes)
            first_ww = sampler.state.first_ww
            added_ww = (first_ww @ leading == 0)[:, None] * (first_ww == 0) * USUAL_RMS**2
            if roles.any(1).argmax() == ROLES.index("embedding"):
                squares = first_ww / np.maximum(self._role_sizes.sum(0), 1)
                added_ww = np.maximum(added_ww, leading * (SMALLEST_TABLE**2 - squares))
            sums = self._without_dominant_input(sums)
        sizes, plain = self._role_sizes.sum(0), sampler.state.sums
        moves = self._moves(hyper, updater, schedule) if self.paths.wanted else None
        fall_share = hyper.values["lr"] * np.sqrt(plain[..., _GG] * plain[..., UU])
        fall_share, learning = ratio(fall_share, fall_share.sum(1, keepdims=True)), sizes * sampler.sampled.any(0)

        def snapshot(sums: np.ndarray, add: Callable[[np.ndarray], np.ndarray], multipliers: np.ndarray) -> Snapshot:
            shares = add(fall_share)
            fields = [0 * shares] * len(Moves._fields) if moves is None else map(add, moves.transpose(2, 0, 1))
            return sampler.snapshot(sums, add, hyper.values["lr"], added_ww)._replace(
                run=run,
                hyperparameters=multipliers,
                summaries=self.summaries.report(),
                roles=ratio(add(self._role_sizes).T, add(sizes[None]).T),
                moves=Moves(*fields),
                fall_share=shares,
                weights=add(learning[None])[0] / max(1, learning.sum()),
            )

        whole = snapshot(sums, lambda values: values @ scopes, hyper.state.log_multipliers[:, ~hyper.is_rate])
        if not settings.per_tensor:
            return self.layout(whole)
        rows = hyper.rows
        of_tensors = snapshot(plain, rows.gather, rows.gather(hyper.state.tensor_logs).reshape(self._members, -1))
        return self.layout(whole, of_tensors, rows.gather(self.moving(hyper, updater)))

    def _without_dominant_input(self, sums: np.ndarray) -> np.ndarray:
        """Shrinks the sums of a first hidden matrix whose weights start far larger than the others'.

        A layer with two or three inputs does, and would hide how large the steps are for the layers after it.
        """
        sizes = self._role_sizes[ROLES.index("hidden")]
        if np.count_nonzero(sizes) < 2:
            return sums
        first, rms = int((sizes > 0).argmax()), np.sqrt(self.sampler.state.first_ww / np.maximum(sizes, 1))
        others = typical(rms, sizes * (np.arange(len(sizes)) != first), np.inf)
        sums = sums.copy()
        sums[:, first] /= np.maximum(rms[:, first] / (LARGEST_INPUT * others), 1)[:, None] ** 2
        return sums


def _five(updater: Updater, bucket: Bucket, gradients: Gradients) -> Sequence[Tensor]:
    """Sketches of g, p, m, u and w."""
    if bucket.params[0].sparse:
        return _five_of_rows(bucket, gradients[bucket.indices[0]])
    g, w = bucket.sketch(bucket.gradient(gradients)), bucket.sketch(bucket.weights())
    return g, bucket.state["previous"], updater.momentum(bucket), bucket.last_direction(), w


def _five_of_rows(bucket: Bucket, gradient: Any) -> Sequence[Tensor]:
    """Of a table with sparse gradients: only the rows that either of the two steps touched."""
    param = bucket.params[0]
    pair = [gradient, param.state["previous"].coalesce() if "previous" in param.state else gradient * 0]
    rows = torch.cat([each.indices()[0] for each in pair]).unique()
    state = {name: param.state[name].index_select(0, rows).flatten()[None] for name in bucket.rule.buffers}
    w = param.weight.index_select(0, rows)
    g, p = (torch.zeros_like(w).index_copy_(0, torch.searchsorted(rows, x.indices()[0]), x.values()) for x in pair)
    five = (g, p, state["momentum"], bucket.rule.last_direction(state, bucket.context), w)
    return [tensor.flatten()[None] for tensor in five]

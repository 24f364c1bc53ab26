"""Feeds the sampler from the optimiser's buckets, and makes the observation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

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
from lhopt_env.observers.sums import Sums, dot_products
from lhopt_env.observers.trackers import Snapshot
from lhopt_env.optim.buckets import Bucket, sketch_stride
from lhopt_env.optim.clipping import Clipper
from lhopt_env.optim.control.hyperparameters import Hyperparameters
from lhopt_env.optim.params import SMALLEST_TABLE, USUAL_RMS, Gradients, Param, membership, trainable_size, typical
from lhopt_env.optim.paths import Paths
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.updater import Updater
from lhopt_env.policy.settings import ROLES, observation_layout, summary_fields

_GG, _MM, _GM = map(Sums._fields.index, ("gg", "mm", "gm"))
# The first hidden matrix counts as if its weights were at most this many times as large as the others'.
LARGEST_INPUT = 4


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
        self._params, self._members, self._settings = params, members, settings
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
        self.sampler = Sampler(sizes, members, settings.needs, settings.variance_threshold, shards)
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
            own, first = bucket.own(gradients), bucket.params[0]
            if not first.sparse:
                previous, now = bucket.state["previous"], bucket.sketch(bucket.stack(own))
                previous.copy_(now if chosen is None else torch.where(chosen, now, previous))
            elif own[0] is None:
                first.state.pop("previous", None)
            else:
                first.state["previous"] = own[0].clone()
        self.state.paired[rows], self.state.previous_norm[rows] = 1, norms[rows]

    def unpair(self, rows: np.ndarray) -> None:
        self.state.paired[rows] = 0

    def _samples(self, updater: Updater, gradients: Gradients) -> Iterator[Sample]:
        for bucket in updater.buckets:
            own, first = bucket.own(gradients), bucket.params[0]
            if first.sparse and own[0] is not None:
                yield _sample_of_rows(bucket, own[0])
            elif any(gradient is not None for gradient in own):
                g, w = bucket.sketch(bucket.stack(own)), bucket.sketch(bucket.context.weights())
                five = (g, bucket.state["previous"], updater.momentum(bucket), bucket.last_direction(), w)
                yield Sample(bucket.indices, [tensor.contiguous() for tensor in five], first.size, first.sketch_scale)

    def sample(
        self, updater: Updater, clipper: Clipper, gradients: Gradients, rows: np.ndarray, norms: np.ndarray
    ) -> None:
        """Adds this step to the statistics of `rows`, before the gradients are used."""
        samples = self._samples(updater, gradients)
        kept = list(samples) if self.summaries.kinds else []
        sums = self.sampler.measure(kept or samples, partial(updater.kernels.along_rows, dot_products))
        sums[:, [gradient is None for gradient in gradients]] = 0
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
        if kept:
            self._summarise(kept, gradients, rows)

    def _summarise(self, samples: Sequence[Sample], gradients: Gradients, rows: np.ndarray) -> None:
        outputs = self.activations.take() if self.activations else {}
        tensors: dict[str, dict[int, Tensor]] = {kind: {} for kind in KINDS}
        for indices, (g, _, _, u, w), *_ in samples:
            for index, *three in zip(indices, *(tensor.split(self._members) for tensor in (w, u, g)), strict=True):
                param = self._params[index]
                for kind, tensor in zip(
                    KINDS, (*three, outputs.get(param.module) if param.names else None), strict=True
                ):
                    if tensor is not None and gradients[index] is not None:
                        tensors[kind][index] = tensor
        self.summaries.add(tensors, rows)

    def record_activations(self, wanted: bool) -> None:
        """Whether the next forward pass belongs to a sample."""
        if self.activations is not None:
            self.activations.take()
            self.activations.recording = wanted

    def next_window(self, rows: np.ndarray) -> None:
        self.sampler.forget(rows, self._settings.statistics_memory)
        self.paths.state.samples[rows] *= self._settings.statistics_memory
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
        if settings.stand_ins:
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
        heat = hyper.values["lr"] * np.sqrt(plain[..., _GG] * plain[..., UU])
        heat, learning = ratio(heat, heat.sum(1, keepdims=True)), sizes * sampler.sampled.any(0)

        def snapshot(sums: np.ndarray, add: Callable[[np.ndarray], np.ndarray], multipliers: np.ndarray) -> Snapshot:
            shares = add(heat)
            fields = [0 * shares] * len(Moves._fields) if moves is None else map(add, moves.transpose(2, 0, 1))
            return sampler.snapshot(sums, add, hyper.values["lr"], added_ww)._replace(
                run=run,
                hyperparameters=multipliers,
                summaries=self.summaries.report(),
                roles=ratio(add(self._role_sizes).T, add(sizes[None]).T),
                moves=Moves(*fields),
                heat=shares,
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


def _sample_of_rows(bucket: Bucket, gradient: Tensor) -> Sample:
    """Of a table with sparse gradients: only the rows that either of the two steps touched."""
    param = bucket.params[0]
    pair = [gradient, param.state["previous"].coalesce() if "previous" in param.state else gradient * 0]
    rows = torch.cat([each.indices()[0] for each in pair]).unique()
    state = {name: param.state[name].index_select(0, rows).flatten()[None] for name in bucket.rule.buffers}
    w = param.weight.index_select(0, rows)
    g, p = (torch.zeros_like(w).index_copy_(0, torch.searchsorted(rows, x.indices()[0]), x.values()) for x in pair)
    five = (g, p, state["momentum"], bucket.rule.last_direction(state, bucket.context), w)
    return Sample(bucket.indices, [tensor.flatten()[None] for tensor in five], w.numel())

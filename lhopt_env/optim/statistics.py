"""Feeds the sampler from the optimiser's buckets, and makes the observation."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.observers.activations import Activations
from lhopt_env.observers.moves import Moves, random_walk
from lhopt_env.observers.sampler import SIZE, UU, Sample, Sampler, sampled
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import ratio
from lhopt_env.observers.summaries import KINDS, Summaries
from lhopt_env.observers.sums import Sums, dot_products, optional_sums
from lhopt_env.observers.trackers import Snapshot
from lhopt_env.optim.buckets import Bucket, chosen_members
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
        self._usual_squares = np.array([param.usual_rms for param in params]) ** 2
        self._role_sizes = np.array([membership(params, role) * [param.size for param in params] for role in ROLES])
        self._sizes = self._role_sizes.sum(0)
        self.sampler = Sampler(self._sizes, members, self._needs, shards)
        self.summaries = Summaries(members, kinds, self._scopes, summary_fields(settings), settings.summaries)
        self.state, self._optional_sums = PairState(members), not self._needs.isdisjoint(Sums._fields)
        self.activations = None
        if "activations" in kinds:
            if model is None:
                raise ValueError("The tracker 'activations' needs the model itself, not only its parameters.")
            owners = {param.module for param in params if param.names}
            self.activations = Activations({path: model.get_submodule(path) for path in owners})

    def keep(self, buckets: Sequence[Bucket], gradients: Gradients, rows: np.ndarray, norms: np.ndarray) -> None:
        """Keeps the gradients of `rows` for the next sample."""
        chosen = chosen_members(rows, self._params[0].weight)
        for bucket in buckets:
            bucket.keep(gradients, chosen)
        self.state.paired[rows], self.state.previous_norm[rows] = 1, norms[rows]

    def _sample(self, bucket: Bucket, updater: Updater, gradients: Gradients) -> Sample:
        params, arguments = bucket.params, (gradients, updater.table, updater.momentum)
        sizes, scales = [param.size for param in params], [param.sketch_scale for param in params]
        if not (self._optional_sums or params[0].sparse):
            return Sample(bucket.indices, bucket.sample(*arguments), sizes, scales)
        five, threshold = bucket.five(*arguments), self._settings.variance_threshold
        sums = bucket.dot_products(dot_products, five)
        if self._optional_sums:
            by_stack = zip(*map(bucket.by_stack, five), strict=True)
            more = [torch.cat(optional_sums(parts, self._needs, threshold), 1) for parts in by_stack]
            sums = torch.cat([sums, torch.cat(more)], 1)
        return Sample(bucket.indices, sums, *(([five[0].numel()], [1]) if params[0].sparse else (sizes, scales)))

    def sample(
        self, updater: Updater, clipper: Clipper, gradients: Gradients, rows: np.ndarray, norms: np.ndarray
    ) -> None:
        """Adds this step to the statistics of `rows`, before the gradients are used."""
        updater.ready_for_sample(clipper)
        present = [bucket for bucket in updater.buckets if gradients[bucket.indices[0]] is not None]
        sums = self.sampler.measure([self._sample(bucket, updater, gradients) for bucket in present])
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
            self._summarise({each: each.five(gradients, updater.table, updater.momentum) for each in present}, rows)

    def _summarise(self, fives: Mapping[Bucket, Sequence[Tensor]], rows: np.ndarray) -> None:
        outputs = self.activations.take() if self.activations else {}
        tensors: dict[str, dict[int, Tensor]] = {kind: {} for kind in KINDS}
        for bucket, (g, _, _, u, w) in fives.items():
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

    def _moves(self, hyper: Hyperparameters, updater: Updater, schedule: np.ndarray) -> list[np.ndarray]:
        """`[members, params]` for each field of `Moves`, after a window whose mean base schedule was `schedule`."""
        if not self.paths.wanted:
            return [np.zeros(updater.state.count.shape)] * len(Moves._fields)
        products, sums = self.paths.measure(updater.buckets), self.sampler.state.sums
        sizes = self._sizes * (updater.state.count > 0)
        samples = ratio(sums[..., SIZE], sizes)
        if any(sparse := [param.sparse for param in self._params]):
            # A sample of a sparse table holds all of its update, and few of its weights.
            samples = np.where(sparse, self.paths.state.samples[:, None], samples)
        step = (hyper.applied_rates * schedule[:, None]) ** 2 * ratio(sums[..., UU], samples)
        walk = step * random_walk(updater.state.count - hyper.rows.state.updates, 1 - hyper.values["momentum"])
        return [*products, walk * (products[1] > 0), sizes * hyper.values["lr"] ** 2, sizes * self._usual_squares]

    def moving(self, hyper: Hyperparameters, updater: Updater) -> np.ndarray:
        """`[members, params]`: which were updated in this window, and have shown a sample that they move."""
        return (updater.state.count > hyper.rows.state.updates) & (self.sampler.state.sums[..., UU] > 0)

    def observe(
        self, hyper: Hyperparameters, updater: Updater, schedule: np.ndarray, run: dict[str, np.ndarray]
    ) -> np.ndarray:
        """`[members, entries]`."""
        sampler, rates, rows = self.sampler, hyper.values["lr"], hyper.rows
        sums, summaries = sampler.state.sums, self.summaries.report()
        fall = rates * np.sqrt(sums[..., _GG] * sums[..., UU])
        learning = self._sizes * sampler.sampled.any(0)
        of_members = [*self._moves(hyper, updater, schedule), ratio(fall, fall.sum(1, keepdims=True))]
        columns = np.array([*sampler.columns(sums, rates), *of_members])
        of_model = np.array([*self._role_sizes, self._sizes, learning / max(1, learning.sum())])

        def snapshot(columns: np.ndarray, of_model: np.ndarray, multipliers: np.ndarray) -> Snapshot:
            (*moves, fall_share), roles = columns[-len(of_members) :], ratio(of_model[:-2], of_model[-2]).T
            return Snapshot(
                *sampled(columns), run, multipliers, summaries, roles, Moves(*moves), fall_share, of_model[-1]
            )

        scoped, scopes = (
            self._with_fallback_roles(columns, rates) if self._settings.fallback_roles else (columns, self._scopes)
        )
        whole = snapshot(scoped @ scopes, of_model @ scopes, hyper.state.log_multipliers[:, ~hyper.is_rate])
        if not self._settings.per_tensor:
            return self.layout(whole)
        logs = rows.gather(hyper.state.tensor_logs).reshape(self._members, -1)
        of_tensors = snapshot(rows.gather(columns, 2), rows.gather(of_model), logs)
        return self.layout(whole, of_tensors, rows.gather(self.moving(hyper, updater)))

    def _with_fallback_roles(self, columns: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns and the `[params, scopes]` that the setting `fallback_roles` makes."""
        sampler, first_ww = self.sampler, self.sampler.state.first_ww
        roles = (self._role_sizes > 0) & sampler.sampled.any(0)
        leading = roles[roles.any(1).argmax()]
        added_ww = (first_ww @ leading == 0)[:, None] * (first_ww == 0) * USUAL_RMS**2
        if roles.any(1).argmax() == ROLES.index("embedding"):
            added_ww = np.maximum(added_ww, leading * (SMALLEST_TABLE**2 - first_ww / np.maximum(self._sizes, 1)))
        own = sampler.columns(self._without_dominant_input(sampler.state.sums), rates, added_ww)
        scopes = np.where(np.array(self._settings.scopes) == "hidden", leading[:, None], self._scopes)
        return np.array([*own, *columns[len(own) :]]), scopes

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

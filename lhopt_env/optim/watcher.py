"""Samples a run's statistics, and makes the observation from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.statistics import cosine_gradient_update, ratio
from lhopt_env.observers.summaries import KINDS, summarise
from lhopt_env.observers.sums import Sums, arrange, by_scope, dot_products, in_units_of, with_optional
from lhopt_env.observers.trackers import Snapshot
from lhopt_env.optim.hyperparameters import Hyperparameters
from lhopt_env.optim.inspection import USUAL_RMS
from lhopt_env.optim.ledger import Ledger, every
from lhopt_env.optim.params import ROLES, Param, membership
from lhopt_env.optim.resident import as_array, as_tensor
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.updater import Gradients, Updater
from lhopt_env.policy.settings import as_tracker, observation_layout, summary_fields

_UU, _SIZE = Sums._fields.index("uu"), Sums._fields.index("size")


class Watcher:
    """A sample takes two valid steps in a row: the first gradient is kept, and the second is measured against it."""

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings, updater: Updater) -> None:
        self._params, self._members, self._settings, self._updater = params, members, settings, updater
        self.layout = observation_layout(settings)
        self._needs = {needs for observer in settings.observers if (needs := as_tracker(observer).needs)}
        self.kinds = [kind for kind in KINDS if kind in self._needs]
        if self.kinds and updater.shards is not None:
            raise ValueError(
                f"The tracker {self.kinds[0]!r} has quantiles, which do not add up over the shards of a parameter. "
                "Leave it out of `observers`."
            )
        self._fields = summary_fields(settings)
        self._membership = np.stack([membership(params, scope) for scope in settings.scopes], axis=1).astype(float)
        self.book = Ledger(
            members,
            paired=(),
            previous_norm=(),
            first_ww=(len(params),),
            sums=(len(params), len(Sums._fields)),
            summaries=(len(self.kinds), len(settings.scopes), len(self._fields)),
            summarised=(),
        )
        self._sizes = np.array([max(1, param.size) for param in params])

    def keep(self, gradients: Gradients, rows: np.ndarray, norms: np.ndarray) -> None:
        """Keeps the gradients of `rows` for the next sample."""
        chosen = None if every(rows) else as_tensor(rows, self._params[0].weight.device)[:, None]
        for param, gradient in zip(self._params, gradients, strict=True):
            if gradient is None:
                if "previous" in param.state:
                    param.state["previous"].zero_()
                continue
            if "previous" not in param.state:
                param.state["previous"] = torch.zeros_like(gradient)
            previous = param.state["previous"]
            previous.copy_(gradient if chosen is None else torch.where(chosen, gradient, previous))
        np.copyto(self.book.paired, 1, where=rows)
        np.copyto(self.book.previous_norm, norms, where=rows)

    def sample(self, gradients: Gradients, rows: np.ndarray, norms: np.ndarray, outputs: dict[str, Tensor]) -> None:
        """Adds this step to the statistics of `rows`. Call it before the gradients are used."""
        book, members, compiler = self.book, self._members, self._updater.compiler
        indices, measured = [], []
        tensors: dict[str, dict[int, Tensor]] = {kind: {} for kind in self.kinds}
        parts = zip(self._params, self._updater.transforms, self._updater.last_coefficients(), gradients, strict=True)
        for index, (param, transform, k, gradient) in enumerate(parts):
            if gradient is None:
                continue
            started = "momentum" in param.state
            previous = (
                param.state["previous"].to(gradient.dtype) if "previous" in param.state else torch.zeros_like(gradient)
            )
            momentum = param.state["momentum"] if started else torch.zeros_like(gradient)
            direction = transform.direction(param, k, compiler) if started else momentum
            five = (gradient, previous, momentum, direction, param.weight)
            g, p, m, u, w = five if members > 1 else [tensor.reshape(1, -1) for tensor in five]
            indices.append(index)
            dots = compiler.along_rows(dot_products, g, p, m, u, w)
            measured.append(with_optional(dots, g, p, u, self._needs, self._settings.variance_threshold))
            if self.kinds:
                output = outputs.get(param.names[0].rpartition(".")[0]) if param.names else None
                for kind, tensor in zip(KINDS, (w, u, g, output), strict=True):
                    if kind in tensors and tensor is not None:
                        tensors[kind][index] = tensor
        if not indices:
            return
        sums = arrange(
            as_array(torch.stack(measured, dim=1), self._updater.resident), self._sizes[indices], self._needs
        )
        if self._updater.shards is not None:
            sums[0, :, _SIZE + 1 :] = self._updater.shards.add_up(sums[0, :, _SIZE + 1 :], indices)
        # Correcting the two sums spares a pass over the momentum.
        correction = np.maximum(self._updater.book.correction[:, indices], 1e-4)
        sums[..., Sums._fields.index("mm")] /= correction**2
        sums[..., Sums._fields.index("gm")] /= correction
        # A spike counts as if it were four times the running norm, so that it cannot drown the other samples.
        largest = np.maximum(np.maximum(norms, book.previous_norm), 1e-100)
        unit = np.where(
            self._updater.book.norm_weight > 0, np.maximum(self._updater.running_norm, largest / 4), largest
        )
        rows = rows & np.isfinite(sums).all((1, 2))
        book.sums[:, indices] += in_units_of(np.where(rows, unit, 1), np.where(rows[:, None, None], sums, 0))
        if self.kinds:
            self._summarise(tensors, rows)

    def _summarise(self, tensors: dict[str, dict[int, Tensor]], rows: np.ndarray) -> None:
        book = self.book
        book.summarised += rows
        mix = 1 / book.summarised[rows, None] if self._settings.summaries == "window" else 1
        for which, kind in enumerate(self.kinds):
            for scope, inside in enumerate(self._membership.T):
                # A module's weight and bias share one output.
                chosen = {id(tensor): tensor for index, tensor in tensors[kind].items() if inside[index]}
                if chosen:
                    values = torch.cat([tensor.reshape(self._members, -1) for tensor in chosen.values()], dim=1)
                    found = np.nan_to_num(summarise(values, self._fields).cpu().numpy()[rows])
                    book.summaries[rows, which, scope] = mix * found + (1 - mix) * book.summaries[rows, which, scope]

    def sensitivity(self) -> np.ndarray:
        """`[members, params]`: |g| |w| in a common unit. It bounds what a relative change does to the loss."""
        sums = Sums(*self.book.sums.transpose(2, 0, 1))
        return np.sqrt(sums.gg * sums.ww)

    @property
    def sampled(self) -> np.ndarray:
        """`[members, params]`: which have had a gradient in a sample."""
        return self.book.sums[..., _SIZE] > 0

    def alignment(self) -> np.ndarray:
        """`[members]`: the cosine of gradient and last update: of the hidden matrices or, if none learns, of all."""
        scopes = np.stack([membership(self._params, "hidden"), membership(self._params, "all")], axis=1)
        sums = by_scope(self.book.sums, scopes.astype(float))
        cosines = cosine_gradient_update(sums)
        return np.where(sums.size[:, 0] > 0, cosines[:, 0], cosines[:, 1])

    def next_window(self, rows: np.ndarray) -> None:
        self.book.sums[rows] *= self._settings.statistics_memory
        self.book.summarised[rows] = 0

    def observe(self, hyper: Hyperparameters, run: dict[str, np.ndarray]) -> np.ndarray:
        book = self.book
        samples = ratio(book.sums[..., _SIZE], self._sizes)
        sums, first_ww, scopes = book.sums, book.first_ww * samples, self._membership
        if self._settings.stand_ins:
            roles = (membership(self._params, role) & self.sampled.any(0) for role in ROLES)
            leading = next((inside for inside in roles if inside.any()), membership(self._params, "hidden"))
            scopes = np.where(np.array(self._settings.scopes) == "hidden", np.asarray(leading)[:, None], scopes)
            from_zero = (first_ww @ leading == 0)[:, None] * USUAL_RMS**2 * sums[..., _SIZE] * (first_ww == 0)
            sums, first_ww = sums + from_zero[..., None] * (np.array(Sums._fields) == "ww"), first_ww + from_zero
        snapshot = Snapshot(
            sums=by_scope(sums, scopes),
            step_squared=(hyper.values["lr"] ** 2 * sums[..., _UU]) @ scopes,
            first_ww=first_ww @ scopes,
            run=run,
            hyperparameters=hyper.book.log[:, ~hyper.is_rate],
            summaries={kind: book.summaries[:, which].copy() for which, kind in enumerate(self.kinds)},
        )
        return self.layout(snapshot)

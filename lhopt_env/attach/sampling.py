"""Turns two consecutive steps of a stock optimiser into the value of every tracker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.attaching import parameters_of, params_of
from lhopt_env.attach.torch_states import reader_for
from lhopt_env.observers.digests import Digest, digest, summarise_digests
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.statistics import log_noise_scale
from lhopt_env.observers.summaries import FIELDS, KINDS
from lhopt_env.observers.sums import Sums, by_scope, collect, in_units_of, measure
from lhopt_env.observers.trackers import TRACKERS, Snapshot
from lhopt_env.optim.params import Param, membership, own_values, plain_path, real_gradient
from lhopt_env.optim.team import find_team

# The weight that earlier samples keep in the noise scale, which one pair of gradients estimates poorly.
NOISE_MEMORY = 0.8
_SCALARS = [tracker for tracker in TRACKERS.values() if tracker.axes == ("scopes",)]
_NEEDS = {tracker.needs for tracker in _SCALARS if tracker.needs}
_GG, _PP, _UU = map(Sums._fields.index, ("gg", "pp", "uu"))


def _precise(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(torch.promote_types(real.dtype, torch.float32))


def _row(param: Param, tensor: Tensor) -> Tensor:
    return (tensor if param.shard is None else param.shard.own(tensor)).reshape(1, -1)


class Sampler:
    """Call `keep` before one update and `sample` before the next. It writes to no tensor of the run."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, scopes: Sequence[str] | None, threshold: float
    ) -> None:
        self._model, self._optimizer, self._given, self._threshold = model, optimizer, scopes, threshold
        self._read = reader_for(optimizer)
        self._kept: dict[Tensor, tuple[Tensor, dict[str, Any]]] = {}
        self._first_ww: dict[Tensor, float] = {}
        self._survey()

    def _survey(self) -> None:
        self._parameters = parameters_of(self._optimizer)
        self._params = params_of(self._model, self._parameters)
        paths = (param.names[0] for param in self._params if param.names and param.size)
        owners = (path.rpartition(".")[0] or path for path in paths)
        scopes = list(dict.fromkeys(["all", *(owners if self._given is None else self._given)]))
        self._membership = np.stack([membership(self._params, scope) for scope in scopes], axis=1).astype(float)
        self._scopes = [plain_path(scope) for scope in scopes]
        self.modules = {plain_path(path): found for path, found in self._model.named_modules() if path in scopes}
        self._noise = np.zeros((1, len(self._params), len(Sums._fields)))
        shards = [param.shard for param in self._params]
        team = find_team(self._parameters) if any(shards) else None
        self._shards = Shards(shards, team.ranks) if team else None

    def _gradient(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        """An unscaled copy, with the sign that the optimiser descends."""
        gradient, scale = real_gradient(parameter), getattr(self._optimizer, "grad_scale", None)
        if gradient is None:
            return None
        return _precise(gradient) * ((-1 if group.get("maximize") else 1) * (1 if scale is None else 1 / scale))

    def keep(self) -> bool:
        """Returns whether there was any gradient."""
        if list(map(id, parameters_of(self._optimizer))) != list(map(id, self._parameters)):
            self._survey()
        self._kept = {}
        for group in self._optimizer.param_groups:
            # A scheduler may change the group before the sample, and a rate that is a tensor in place.
            then = group | {"lr": float(group["lr"])}
            for parameter in group["params"]:
                if (gradient := self._gradient(parameter, group)) is not None:
                    self._kept[parameter] = gradient, then
        for parameter, param in zip(self._parameters, self._params, strict=True):
            if parameter in self._kept and parameter not in self._first_ww:
                weights = _precise(own_values(parameter, param.shard)).reshape(-1)
                self._first_ww[parameter] = float(weights.dot(weights))
        return bool(self._kept)

    def sample(self, updates: float, activations: dict[str, Digest]) -> dict[str, float] | None:
        """`None` if either step was invalid."""
        kept, self._kept = self._kept, {}
        indices, rows, rates, first_ww = [], [], [], []
        digests: dict[int, list[Digest]] = {}
        for index, (parameter, param) in enumerate(zip(self._parameters, self._params, strict=True)):
            if parameter not in kept:
                continue
            previous, group = kept.pop(parameter)
            gradient, weights = self._gradient(parameter, group), _precise(parameter.detach())
            # Indexing would add an entry to the optimiser's state.
            stored = self._optimizer.state.get(parameter, {})
            if gradient is None or not (stored or isinstance(self._optimizer, torch.optim.SGD)):
                continue
            state = {name: _precise(value) if torch.is_tensor(value) else value for name, value in stored.items()}
            momentum, direction = self._read(group, state, previous, weights, updates)
            g, p, m, u, w = (_row(param, tensor) for tensor in (gradient, previous, momentum, direction, weights))
            indices.append(index)
            rows.append(measure(g, p, m, u, w, _NEEDS, self._threshold))
            rates.append(group["lr"])
            first_ww.append(self._first_ww[parameter])
            if self._shards is None:
                digests[index] = [digest(w), digest(u), digest(g)]
        if not indices:
            return None
        found = np.column_stack([collect(rows, [0] * len(rows), _NEEDS)[0], first_ww])
        if self._shards is not None:
            found = self._shards.add_up(found, indices)
        if not np.isfinite(found).all():
            return None
        found[:, 0] = [self._params[index].size for index in indices]
        return self._scalars(indices, found, np.array(rates)) | self._summaries(digests, activations)

    def _scalars(self, indices: list[int], found: np.ndarray, rates: np.ndarray) -> dict[str, float]:
        sums, inside = found[None, :, :-1], self._membership[indices]
        steps, first_ww = (rates**2 * sums[..., _UU]) @ inside, found[None, :, -1] @ inside
        snapshot = Snapshot(by_scope(sums, inside), steps, first_ww, {}, np.zeros((1, 0)), {})
        columns = {tracker.name: tracker.function(snapshot) for tracker in _SCALARS}
        unit = np.sqrt(np.maximum(sums[..., _GG].sum(1), sums[..., _PP].sum(1)))
        self._noise *= NOISE_MEMORY
        self._noise[:, indices] += in_units_of(np.where(unit > 0, unit, 1), sums)
        columns["log-noise-scale"] = log_noise_scale(by_scope(self._noise, self._membership))
        columns["gradient-norm"] = np.sqrt(snapshot.sums.gg)
        measured = [(place, scope) for place, scope in enumerate(self._scopes) if inside[:, place].any()]
        rows = {name: column[0].tolist() for name, column in columns.items()}
        return {f"{name}/{scope}": row[place] for name, row in rows.items() for place, scope in measured}

    def _summaries(self, digests: dict[int, list[Digest]], activations: dict[str, Digest]) -> dict[str, float]:
        values: dict[str, float] = {}
        for scope, inside in zip(self._scopes, self._membership.T, strict=True):
            chosen = [digests[index] for index in np.flatnonzero(inside).tolist() if index in digests]
            kinds: dict[str, Sequence[Digest]] = dict(zip(KINDS, zip(*chosen, strict=True), strict=False))
            if scope in activations:
                kinds["activations"] = [activations[scope]]
            for kind, parts in kinds.items():
                fields = zip(FIELDS, summarise_digests(parts), strict=True)
                values |= {f"{kind}/{scope}/{field}": float(value) for field, value in fields}
        return values

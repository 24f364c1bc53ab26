"""Feeds the sampler from an optimiser of `torch.optim`, and names the value of every tracker."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.attaching import parameters_of, params_of
from lhopt_env.attach.torch_states import reader_for
from lhopt_env.observers.digests import Digest, digest, summarise_digests
from lhopt_env.observers.sampler import Sample, Sampler, sampled
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.statistics import log_noise_scale
from lhopt_env.observers.summaries import FIELDS, KINDS
from lhopt_env.observers.sums import by_scope, dot_products, optional_sums
from lhopt_env.observers.trackers import TRACKERS, Snapshot
from lhopt_env.optim.distributed.group import find_group
from lhopt_env.optim.params import Param, membership, plain_path, real_gradient, squared_norms

# The weight that earlier samples keep in the noise scale, which one pair of gradients estimates poorly.
NOISE_MEMORY = 0.8
# A monitor has no windows, and so no moves. Roots and roles help an agent, and would tell a reader nothing new.
_BY_SCOPE = [tracker for tracker in TRACKERS.values() if tracker.axes == ("scopes",) and tracker.needs != "moves"]
_SCALARS = [tracker for tracker in _BY_SCOPE if not tracker.name.startswith(("root-", "vector-"))]
_NEEDS = {tracker.needs for tracker in _SCALARS if tracker.needs}
_ONLY = np.ones(1, dtype=bool)


def _precise(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(torch.promote_types(real.dtype, torch.float32))


def _row(param: Param, tensor: Tensor) -> Tensor:
    return (tensor if param.shard is None else param.shard.own(tensor)).reshape(1, -1)


class TorchStatistics:
    """Call `keep` before one update and `sample` before the next. It writes to no tensor of the run."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, scopes: Sequence[str] | None, threshold: float
    ) -> None:
        self._model, self._optimizer, self._given, self._threshold = model, optimizer, scopes, threshold
        self._read = reader_for(optimizer)
        self._kept: dict[Tensor, tuple[Tensor, dict[str, Any]]] = {}
        self._sampler: Any = None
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
        shards = [param.shard for param in self._params]
        group = find_group(self._parameters) if any(shards) else None
        self._shards = Shards(shards, group.ranks) if group else None
        earlier, sizes = self._sampler, [param.size for param in self._params]
        self._sampler = Sampler(sizes, 1, _NEEDS, self._shards)
        if earlier is not None and earlier.state.first_ww.size <= len(sizes):
            self._sampler.state.continue_from(earlier.state)
        self._started = self._sampler.state.first_ww > 0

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
        if (new := ~self._started & [parameter in self._kept for parameter in self._parameters]).any():
            self._sampler.start(squared_norms(params_of(self._model, self._parameters), 1), new)
            self._started |= new
        return bool(self._kept)

    def _samples(self, updates: float, rates: np.ndarray, digests: dict[int, list[Digest]]) -> Iterator[Sample]:
        """One parameter's at a time, to bound the memory. It fills in the `rates` and the `digests` on the way."""
        for index, (parameter, param) in enumerate(zip(self._parameters, self._params, strict=True)):
            if parameter not in self._kept:
                continue
            previous, group = self._kept.pop(parameter)
            gradient, weights = self._gradient(parameter, group), _precise(parameter.detach())
            # Indexing would add an entry to the optimiser's state.
            stored = self._optimizer.state.get(parameter, {})
            if gradient is None or not (stored or isinstance(self._optimizer, torch.optim.SGD)):
                continue
            state = {name: _precise(value) if torch.is_tensor(value) else value for name, value in stored.items()}
            momentum, direction = self._read(group, state, previous, weights, updates)
            g, _, _, u, w = five = [_row(param, t) for t in (gradient, previous, momentum, direction, weights)]
            rates[index] = group["lr"]
            if self._shards is None:
                digests[index] = [digest(w), digest(u), digest(g)]
            sums = torch.cat([dot_products(*five), *optional_sums(five, _NEEDS, self._threshold)], 1)
            yield Sample([index], sums, [param.size], [1])

    def sample(self, updates: float, activations: dict[str, Digest]) -> dict[str, float] | None:
        """`None` if either step was invalid."""
        sampler, rates = self._sampler, np.zeros(len(self._params))
        digests: dict[int, list[Digest]] = {}
        sums = sampler.measure(self._samples(updates, rates, digests))
        if not (sums.any() and np.isfinite(sums).all()):
            return None
        snapshot = Snapshot(*sampled(sampler.columns(sums, rates) @ self._membership), {}, np.zeros((1, 0)), {})
        columns = {tracker.name: tracker.function(snapshot) for tracker in _SCALARS}
        # The first scope is "all".
        unit = np.sqrt(np.maximum(snapshot.sums.gg, snapshot.sums.pp))[:, 0]
        sampler.forget(_ONLY, NOISE_MEMORY)
        sampler.add(sums, np.where(unit > 0, unit, 1), _ONLY)
        columns["log-noise-scale"] = log_noise_scale(by_scope(sampler.state.sums, self._membership))
        columns["gradient-norm"] = np.sqrt(snapshot.sums.gg)
        measured = [(place, scope) for place, scope in enumerate(self._scopes) if snapshot.sums.size[0, place]]
        rows = {name: column[0].tolist() for name, column in columns.items()}
        scalars = {f"{name}/{scope}": row[place] for name, row in rows.items() for place, scope in measured}
        return scalars | self._summaries(digests, activations)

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

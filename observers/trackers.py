"""Trackers: the named entries that an observation is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lhopt_env.observers import statistics
from lhopt_env.observers.statistics import log_ratio
from lhopt_env.observers.summaries import KINDS
from lhopt_env.observers.sums import Sums

# Logs of ratios fit well inside; a tracker with units has the other limit.
LIMIT = 20.0
LIMIT_WITH_UNITS = 1e30


class Snapshot(NamedTuple):
    """All that a tracker can read at a decision."""

    sums: Sums
    step_squared: np.ndarray
    """`[members, scopes]`: the sum of (lr u)^2, to set against `sums.ww`."""
    first_ww: np.ndarray
    """`[members, scopes]`: the sum of w^2 at the start of the run, to set against `sums.ww`."""
    run: dict[str, np.ndarray]
    """`[members]` each: the values of the trackers in `RUN` and `REPEATS`."""
    hyperparameters: np.ndarray
    """`[members, actions]`: the log of each multiplier but the global rate's."""
    summaries: dict[str, np.ndarray]
    """`[members, scopes, fields]` for each kind of tensor that is tracked."""
    roles: np.ndarray | None = None
    """`[scopes, roles]`: the share of each scope's weights that has each role."""


@dataclass(frozen=True)
class Tracker:
    """A function from a `Snapshot` to `[members, *axes]`, where an axis is "scopes", "actions", "fields" or "roles"."""

    name: str
    function: Callable[[Snapshot], np.ndarray]
    axes: tuple[str, ...] = ()
    limit: float = LIMIT_WITH_UNITS
    needs: str | None = None
    """The optional sum or the kind of tensor summary that it reads, "inputs" or "validation"."""


def log_update_size(snapshot: Snapshot) -> np.ndarray:
    """log lr |u| / |w|."""
    return log_ratio(snapshot.step_squared, snapshot.sums.ww) / 2


def log_weight_growth(snapshot: Snapshot) -> np.ndarray:
    """log |w| / |w at the start|."""
    return log_ratio(snapshot.sums.ww, snapshot.first_ww) / 2


def role_share(snapshot: Snapshot) -> np.ndarray:
    return np.repeat(np.asarray(snapshot.roles)[None], len(snapshot.first_ww), axis=0)


# These three stand in for lambdas, with which an optimiser could not be pickled.
def _read_sums(function: Callable[[Sums], np.ndarray], snapshot: Snapshot) -> np.ndarray:
    return function(snapshot.sums)


def _read_run(name: str, snapshot: Snapshot) -> np.ndarray:
    return snapshot.run[name]


def _read_summary(kind: str, snapshot: Snapshot) -> np.ndarray:
    return snapshot.summaries[kind]


def _of_sums(function: Callable[[Sums], np.ndarray], limit: float = LIMIT, needs: str | None = None) -> Tracker:
    return Tracker(function.__name__.replace("_", "-"), partial(_read_sums, function), ("scopes",), limit, needs)


def _of_run(name: str, needs: str | None = None) -> Tracker:
    return Tracker(name, partial(_read_run, name), limit=LIMIT, needs=needs)


def _summary(kind: str) -> Tracker:
    return Tracker(kind, partial(_read_summary, kind), ("scopes", "fields"), needs=kind)


RUN = (
    "progress",
    "log-steps",
    "log-parameters",
    "log-matrices",
    "log-update-cost",
    "log-structure",
    "loss-trend",
    "loss-fall",
    "gradient-trend",
    "gradient-fall",
    "gradient-drop",
    "gradient-spread",
    "clipped-share",
    "skipped-share",
)
VALIDATION = ("validation-trend", "validation-fall", "validation-gap")
# These read the model's inputs.
REPEATS = ("log-passes", "log-planned-passes", "log-weights-per-example")

TRACKERS = {
    tracker.name: tracker
    for tracker in (
        _of_sums(statistics.log_noise_scale),
        _of_sums(statistics.trust_ratio, LIMIT_WITH_UNITS),
        _of_sums(statistics.log_trust_ratio),
        _of_sums(statistics.momentum_gradient_ratio, LIMIT_WITH_UNITS),
        _of_sums(statistics.log_momentum_gradient_ratio),
        _of_sums(statistics.cosine_gradient_momentum, 1),
        _of_sums(statistics.cosine_gradient_update, 1),
        _of_sums(statistics.cosine_gradient_weights, 1),
        _of_sums(statistics.cosine_consecutive_gradients, 1),
        _of_sums(statistics.mean_update, LIMIT_WITH_UNITS, "u_abs"),
        _of_sums(statistics.log_update_rms),
        _of_sums(statistics.gradient_variance_fraction, 1, "varying"),
        _of_sums(statistics.log_second_over_sixth_moment, LIMIT_WITH_UNITS, "g_sixth"),
        Tracker("log-update-size", log_update_size, ("scopes",), LIMIT),
        Tracker("log-weight-growth", log_weight_growth, ("scopes",), LIMIT),
        Tracker("hyperparameters", attrgetter("hyperparameters"), ("actions",), LIMIT),
        Tracker("role-share", role_share, ("scopes", "roles"), 1),
        *map(_of_run, RUN),
        *(_of_run(name, "validation") for name in VALIDATION),
        *(_of_run(name, "inputs") for name in REPEATS),
        *map(_summary, KINDS),
    )
}

# The axes of the trackers that can be read for each tensor.
BY_TENSOR = (("scopes",), ("scopes", "roles"), ("actions",))

DEFAULT_TRACKERS = (
    "log-noise-scale",
    "log-trust-ratio",
    "log-momentum-gradient-ratio",
    "cosine-gradient-momentum",
    "cosine-gradient-update",
    "cosine-gradient-weights",
    "log-update-size",
    "progress",
    "log-steps",
    "log-update-cost",
    "loss-trend",
    "gradient-trend",
    "clipped-share",
    "skipped-share",
    "hyperparameters",
)


def _entries(tracker: Tracker, labels: Mapping[str, Sequence[str]]) -> list[str]:
    return ["/".join((tracker.name, *path)) for path in product(*(labels[axis] for axis in tracker.axes))]


def _read(tracker: Tracker, snapshot: Snapshot, labels: Mapping[str, Sequence[str]]) -> np.ndarray:
    value = np.asarray(tracker.function(snapshot))
    shape = (len(snapshot.first_ww), *(len(labels[axis]) for axis in tracker.axes))
    if value.shape != shape:
        axes = ", ".join(("members", *tracker.axes))
        raise ValueError(f"Tracker {tracker.name!r} returned shape {value.shape}, not {shape} ({axes}).")
    return value


class Observation:
    """Lays trackers out in one vector. An entry is named `tracker`, `tracker/scope` or `tracker/scope/field`.

    After them comes a row for each of `tensors`: `tensor/present`, then `tensor/tracker` for each of `by_tensor`.
    """

    def __init__(
        self,
        trackers: Sequence[Tracker],
        labels: Mapping[str, Sequence[str]],
        by_tensor: Sequence[Tracker] = (),
        tensors: Sequence[str] = (),
        tensor_actions: Sequence[str] = (),
    ) -> None:
        self._trackers, self._labels, self._by_tensor = trackers, labels, by_tensor
        self._row_labels = {**labels, "scopes": tensors, "actions": list(tensor_actions) * len(tensors)}
        entries = [(name, tracker.limit) for tracker in trackers for name in _entries(tracker, labels)]
        row, own = [("present", 1.0)], {**labels, "actions": tensor_actions}
        for tracker in by_tensor:
            unscoped = replace(tracker, axes=tuple(axis for axis in tracker.axes if axis != "scopes"))
            row += [(name, tracker.limit) for name in _entries(unscoped, own)]
        self.row_names = tuple(name for name, _ in row)
        entries += [(f"{tensor}/{name}", limit) for tensor in tensors for name, limit in row]
        self.names = tuple(name for name, _ in entries)
        self.limits = np.array([limit for _, limit in entries], dtype=np.float32)

    def __call__(self, snapshot: Snapshot, of_tensors: Snapshot | None = None) -> np.ndarray:
        """`[members, entries]`, finite and within `limits`."""
        members = len(snapshot.first_ww)
        columns = [_read(tracker, snapshot, self._labels).reshape(members, -1) for tracker in self._trackers]
        if of_tensors is not None:
            present = role_share(of_tensors).any(2, keepdims=True)
            parts = (_read(tracker, of_tensors, self._row_labels) for tracker in self._by_tensor)
            rows = np.concatenate([present, *(part.reshape(*present.shape[:2], -1) for part in parts)], axis=2)
            columns.append((rows * present).reshape(members, -1))
        values = np.concatenate(columns, axis=1)
        return np.where(np.isnan(values), 0, values).clip(-self.limits, self.limits).astype(np.float32)

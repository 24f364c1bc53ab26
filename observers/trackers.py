"""Trackers: the named entries that an observation is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lhopt_env.observers import moves, statistics
from lhopt_env.observers.moves import Moves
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
    moves: Moves | None = None
    """Zero unless a tracker needs "moves"."""
    fall_share: np.ndarray | None = None
    """`[members, scopes]`: each scope's share of the sum of lr |g| |u| over all tensors."""
    weights: np.ndarray | None = None
    """`[scopes]`: each scope's share of the weights that train."""


@dataclass(frozen=True)
class Tracker:
    """A function from a `Snapshot` to `[members, *axes]`, where an axis is "scopes", "actions", "fields" or "roles"."""

    name: str
    function: Callable[[Snapshot], np.ndarray]
    axes: tuple[str, ...] = ()
    limit: float = LIMIT_WITH_UNITS
    needs: str | None = None
    """The optional sum or the kind of tensor summary that it reads, "moves", "inputs" or "validation"."""


def log_update_size(snapshot: Snapshot) -> np.ndarray:
    """log lr |u| / |w|."""
    return log_ratio(snapshot.step_squared, snapshot.sums.ww) / 2


def log_weight_growth(snapshot: Snapshot) -> np.ndarray:
    """log |w| / |w at the start|."""
    return log_ratio(snapshot.sums.ww, snapshot.first_ww) / 2


def fall_share(snapshot: Snapshot) -> np.ndarray:
    """The scope's share of lr |g| |u|, which bounds what one update does to the loss."""
    return np.asarray(snapshot.fall_share)


def log_fall_per_weight(snapshot: Snapshot) -> np.ndarray:
    """The log of that share, over the scope's share of the weights."""
    return log_ratio(np.asarray(snapshot.fall_share), np.asarray(snapshot.weights) + 0 * snapshot.first_ww)


def role_share(snapshot: Snapshot) -> np.ndarray:
    return np.repeat(np.asarray(snapshot.roles)[None], len(snapshot.first_ww), axis=0)


def vector_share(snapshot: Snapshot) -> np.ndarray:
    """The share of the scope's weights that are in biases, gains and other tensors that are no matrix."""
    return role_share(snapshot)[..., -1]


# These stand in for lambdas, with which an optimiser could not be pickled.
def _read_sums(function: Callable[[Sums], np.ndarray], snapshot: Snapshot) -> np.ndarray:
    return function(snapshot.sums)


def _read_moves(function: Callable[[Any], np.ndarray], snapshot: Snapshot) -> np.ndarray:
    return function(snapshot.moves)


def _read_root(function: Callable[[Snapshot], np.ndarray], snapshot: Snapshot) -> np.ndarray:
    value = function(snapshot)
    return np.sign(value) * np.sqrt(np.abs(value))


def _read_run(name: str, snapshot: Snapshot) -> np.ndarray:
    return snapshot.run[name]


def _read_summary(kind: str, snapshot: Snapshot) -> np.ndarray:
    return snapshot.summaries[kind]


def _of_sums(function: Callable[[Sums], np.ndarray], limit: float = LIMIT, needs: str | None = None) -> Tracker:
    return Tracker(function.__name__.replace("_", "-"), partial(_read_sums, function), ("scopes",), limit, needs)


def _of_moves(function: Callable[[Moves], np.ndarray], limit: float = LIMIT) -> Tracker:
    return Tracker(function.__name__.replace("_", "-"), partial(_read_moves, function), ("scopes",), limit, "moves")


def _root(tracker: Tracker) -> Tracker:
    """The signed square root, which spreads out the small values that a cosine has for most of a run."""
    return replace(tracker, name=f"root-{tracker.name}", function=partial(_read_root, tracker.function))


def _of_run(name: str, needs: str | None = None) -> Tracker:
    return Tracker(name, partial(_read_run, name), limit=LIMIT, needs=needs)


def _summary(kind: str) -> Tracker:
    return Tracker(kind, partial(_read_summary, kind), ("scopes", "fields"), needs=kind)


RUN = (
    "progress",
    "early",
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
        _root(_of_sums(statistics.cosine_gradient_update, 1)),
        _root(_of_sums(statistics.cosine_gradient_weights, 1)),
        _of_moves(moves.log_rate_over_weights),
        _of_moves(moves.log_rate_over_shape),
        _of_moves(moves.log_straightness),
        _of_moves(moves.cosine_consecutive_moves, 1),
        _of_moves(moves.cosine_move_weights, 1),
        Tracker("fall-share", fall_share, ("scopes",), 1, "moves"),
        Tracker("log-fall-per-weight", log_fall_per_weight, ("scopes",), LIMIT, "moves"),
        Tracker("log-update-size", log_update_size, ("scopes",), LIMIT),
        Tracker("log-weight-growth", log_weight_growth, ("scopes",), LIMIT),
        Tracker("hyperparameters", attrgetter("hyperparameters"), ("actions",), LIMIT),
        Tracker("role-share", role_share, ("scopes", "roles"), 1),
        Tracker("vector-share", vector_share, ("scopes",), 1),
        *map(_of_run, RUN),
        *(_of_run(name, "validation") for name in VALIDATION),
        *(_of_run(name, "inputs") for name in REPEATS),
        *map(_summary, KINDS),
    )
}

# The axes of the trackers that can be read for each tensor.
BY_TENSOR = (("scopes",), ("scopes", "roles"), ("actions",))

# What the shipped agent sees. None tells it the kind or the size of the job, which it would learn by heart.
RUN_TRACKERS = (
    *("progress", "early", "log-steps", "log-update-cost", "gradient-trend", "gradient-drop"),
    *("log-planned-passes", "log-weights-per-example", "hyperparameters"),
)
TENSOR_TRACKERS = (
    *("log-rate-over-weights", "log-rate-over-shape", "log-update-rms"),
    *("root-cosine-gradient-update", "root-cosine-gradient-weights", "cosine-consecutive-gradients"),
    *("log-momentum-gradient-ratio", "log-straightness", "cosine-consecutive-moves", "cosine-move-weights"),
    *("fall-share", "log-fall-per-weight", "vector-share", "hyperparameters"),
)
CARD_TRACKERS = (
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
    shape = (len(snapshot.first_ww), *map(len, map(labels.__getitem__, tracker.axes)))
    if value.shape != shape:
        axes = ", ".join(("members", *tracker.axes))
        raise ValueError(f"Tracker {tracker.name!r} returned shape {value.shape}, not {shape} ({axes}).")
    return value


class Observation:
    """Lays trackers out in one vector. An entry is named `tracker`, `tracker/scope` or `tracker/scope/field`.

    After them comes a row for each tensor: `tensor-0/present`, then `tensor-0/tracker` for each of `by_tensor`.
    """

    def __init__(
        self,
        trackers: Sequence[Tracker],
        labels: Mapping[str, Sequence[str]],
        by_tensor: Sequence[Tracker] = (),
        tensor_actions: Sequence[str] = (),
    ) -> None:
        self._trackers, self._labels, self._by_tensor, self._actions = trackers, labels, by_tensor, tensor_actions
        self._run = [(name, tracker.limit) for tracker in trackers for name in _entries(tracker, labels)]
        self._row, own = [("present", 1.0)], {**labels, "actions": tensor_actions}
        for tracker in by_tensor:
            unscoped = replace(tracker, axes=tuple(axis for axis in tracker.axes if axis != "scopes"))
            self._row += [(name, tracker.limit) for name in _entries(unscoped, own)]
        self.row_names = tuple(name for name, _ in self._row)
        self._by_rows: dict[int, tuple[Sequence[str], np.ndarray]] = {}

    def names(self, rows: int) -> list[str]:
        return list(self._laid_out(rows)[0])

    def limits(self, rows: int) -> np.ndarray:
        return self._laid_out(rows)[1].copy()

    def _laid_out(self, rows: int) -> tuple[Sequence[str], np.ndarray]:
        if rows not in self._by_rows:
            of_tensors = [(f"tensor-{row}/{name}", limit) for row in range(rows) for name, limit in self._row]
            entries = self._run + of_tensors
            self._by_rows = {rows: ([name for name, _ in entries], np.array([x for _, x in entries], np.float32))}
        return self._by_rows[rows]

    def __call__(
        self, snapshot: Snapshot, of_tensors: Snapshot | None = None, present: np.ndarray | None = None
    ) -> np.ndarray:
        """`[members, entries]`, finite and within `limits`. A row is zero unless `[members, rows]` `present`."""
        members, rows = len(snapshot.first_ww), 0 if present is None else present.shape[1]
        columns = [_read(tracker, snapshot, self._labels).reshape(members, -1) for tracker in self._trackers]
        if of_tensors is not None and present is not None:
            labels = {**self._labels, "scopes": [""] * rows, "actions": list(self._actions) * rows}
            parts = [present, *(_read(tracker, of_tensors, labels) for tracker in self._by_tensor)]
            table = np.concatenate([part.reshape(members, rows, -1) for part in parts], axis=2)
            columns.append(np.where(present[..., None], table, 0).reshape(members, -1))
        values, limits = np.concatenate(columns, axis=1), self._laid_out(rows)[1]
        return np.minimum(np.maximum(np.where(np.isnan(values), 0, values), -limits), limits).astype(np.float32)

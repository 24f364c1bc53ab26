"""Trackers: the named entries that an observation is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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


@dataclass(frozen=True)
class Tracker:
    """A function from a `Snapshot` to `[members, *axes]`, where an axis is "scopes", "actions" or "fields"."""

    name: str
    function: Callable[[Snapshot], np.ndarray]
    axes: tuple[str, ...] = ()
    limit: float = LIMIT_WITH_UNITS
    needs: str | None = None
    """The optional sum or the kind of tensor summary that it reads, or "inputs"."""


def log_update_size(snapshot: Snapshot) -> np.ndarray:
    """log lr |u| / |w|."""
    return log_ratio(snapshot.step_squared, snapshot.sums.ww) / 2


def log_weight_growth(snapshot: Snapshot) -> np.ndarray:
    """log |w| / |w at the start|."""
    return log_ratio(snapshot.sums.ww, snapshot.first_ww) / 2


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
        *map(_of_run, RUN),
        *(_of_run(name, "inputs") for name in REPEATS),
        *map(_summary, KINDS),
    )
}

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


class Observation:
    """Lays trackers out in one vector. An entry is named `tracker`, `tracker/scope` or `tracker/scope/field`."""

    def __init__(self, trackers: Sequence[Tracker], labels: dict[str, Sequence[str]]) -> None:
        self._trackers = [(tracker, tuple(len(labels[axis]) for axis in tracker.axes)) for tracker in trackers]
        self.names: tuple[str, ...] = ()
        limits: list[float] = []
        for tracker in trackers:
            names = [tracker.name]
            for axis in tracker.axes:
                names = [f"{name}/{label}" for name in names for label in labels[axis]]
            self.names += tuple(names)
            limits += [tracker.limit] * len(names)
        self.limits = np.array(limits, dtype=np.float32)

    def __call__(self, snapshot: Snapshot) -> np.ndarray:
        """`[members, entries]`, finite and within `limits`."""
        members = len(snapshot.first_ww)
        columns = []
        for tracker, shape in self._trackers:
            value = np.asarray(tracker.function(snapshot))
            if value.shape != (members, *shape):
                raise ValueError(
                    f"Tracker {tracker.name!r} returned shape {value.shape}, not {(members, *shape)} "
                    f"({', '.join(('members', *tracker.axes))})."
                )
            columns.append(value.reshape(members, -1))
        values = np.concatenate(columns, axis=1)
        return np.where(np.isnan(values), 0, values).clip(-self.limits, self.limits).astype(np.float32)

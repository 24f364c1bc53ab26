"""The current hyperparameters of every member and parameter, and the moves that change them."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import log_ratio, ratio
from lhopt_env.observers.sums import Sums
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.control.dropout import Dropouts
from lhopt_env.optim.control.rows import TensorRows
from lhopt_env.optim.heuristics.base import Adjustment, Heuristic, Start
from lhopt_env.optim.params import USUAL_RMS, Param, membership, telling_sizes, typical
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.actions import PREFIXES, Action, Hyperparameter

# How far a multiplier may stray, unless its value's own range is the only limit.
REACH = math.log(100)
# A decay in proportion to each tensor's size could outpull the update if it strayed further, and erase the weights.
RELATIVE_DECAY_REACH = math.log(10)
USUAL_CLIP = 1.5
_UNLIMITED = ("lr", "adam-eps", "gradient-accumulation")
# These have a start for each parameter or module, or no range to stop at.
_NO_SINGLE_RANGE = ("dropout", "weight-decay", "grad-norm-clip")
_IN_PARAMETERS = tuple(name for name in PREFIXES if name != "dropout")
_LR, _DECAY = map(_IN_PARAMETERS.index, ("lr", "weight-decay"))


class HyperparameterState(State):
    log_multipliers: np.ndarray = entry("actions")
    tensor_logs: np.ndarray = entry("params", "tensor_actions")
    """Each parameter's own log multipliers."""
    rms: np.ndarray = entry("params")
    """Of the weights, at the last decision."""
    largest_rms: np.ndarray = entry("params")
    lr: np.ndarray = entry()
    """The global starting rate."""
    weight_decay: np.ndarray = entry()
    rates: np.ndarray = entry("params")
    """Each parameter's starting rate."""
    weight_decays: np.ndarray = entry("params")
    log_missed: np.ndarray = entry("params")
    """The moves of the rate from before a parameter joined with a rate of its own."""


class Range(NamedTuple):
    """Starting values, and how far multipliers may take them. Each is `[prefixes, ...]`."""

    start: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, prefixes: Sequence[Hyperparameter], start: np.ndarray) -> Self:
        low, high = np.array([(prefix.low, prefix.high) for prefix in prefixes]).T
        return cls(start, np.minimum(low, start.T).T, np.maximum(high, start.T).T)

    def at(self, logs: np.ndarray) -> np.ndarray:
        return _within(self.start * np.exp(logs), self.low, self.high)

    def log_limits(self) -> np.ndarray:
        """`[2, prefixes, ...]`: the lowest and the highest log multiplier."""
        logs = np.log(np.maximum(self, 1e-300))
        return logs[1:] - logs[0]


def _within(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """`np.clip`, in half the time."""
    return np.minimum(np.maximum(values, low), high)


@cache
def _row_names(prefix: str, rows: int) -> list[str]:
    return [f"{prefix}-tensor-{row}" for row in range(rows)]


def _starting_sizes(params: Sequence[Param], rms: np.ndarray) -> np.ndarray:
    """`[members, params]`: each tensor's RMS, held near what its shape suggests.

    A rate in proportion to the RMS alone would make large tables run away, and tiny starts stall.
    """
    usual = np.array([param.usual_rms for param in params])
    return np.where(rms > 0, rms.clip(usual / 20, 2 * usual), usual / 3)


class Hyperparameters:
    """Each action holds a log multiplier. A parameter's value is its start times the multipliers of its scopes.

    `values[prefix]` is `[members, params]` and holds what is multiplied: for a beta, `1 - beta`.
    """

    def __init__(
        self,
        params: Sequence[Param],
        clock: Clock,
        settings: OptimSettings,
        model: nn.Module | None,
        heuristics: Sequence[Heuristic],
    ) -> None:
        self._params, self._settings, self._model, self._heuristics = params, settings, model, heuristics
        self._clock, self.actions = clock, settings.run_actions
        self._largest_move = np.array([action.log_factors[-1] for action in self.actions])
        self.is_rate = np.array([(action.prefix.name, action.scope) == ("lr", None) for action in self.actions])
        self._by_tensor = settings.relative_to == "tensor"
        self._reach = np.array([self._reach_of(action) for action in self.actions])
        self._prefixes = np.array([action.prefix.name for action in self.actions])
        self._fades = self._prefixes != "gradient-accumulation"
        # Dropout lives in modules, not in parameters.
        self._inside = np.array(
            [membership(params, a.scope if a.prefix.name != "dropout" else None) for a in self.actions]
        )
        self._movable_decay = np.array([param.weight_decay is None for param in params])
        self.dropouts = Dropouts(model, self.actions)
        self._own_actions, self.rows = settings.row_actions, TensorRows(params, len(clock.length), settings)
        lengths = {"actions": len(self.actions), "params": len(params), "tensor_actions": len(self._own_actions)}
        self.state = HyperparameterState(len(clock.length), **lengths)
        self.values: dict[str, np.ndarray] = {}
        names = np.array(_IN_PARAMETERS)
        self._shared_of = (names[:, None] == self._prefixes)[..., None] * self._inside.astype(float)
        """`[prefixes, actions, params]`: 1 where the action multiplies that prefix of the parameter."""
        self._own_of = (np.array(settings.tensor_actions, dtype=str)[:, None] == names).astype(float)
        self._counted = np.array(
            [[b.prefix is a.prefix and b.scope in (None, a.scope) for b in self.actions] for a in self.actions], float
        )
        self._sizes = np.array([param.size for param in params])

    def _reach_of(self, action: Action) -> float:
        if action.prefix.name in _UNLIMITED and not action.scope:
            return math.inf
        return RELATIVE_DECAY_REACH if action.prefix.name == "weight-decay" and self._by_tensor else REACH

    @property
    def _relative_decay(self) -> np.ndarray:
        """`[members]`. A run of n steps can tell a gradient of 1 / sqrt(n) from noise, and more pull would drown it."""
        return self._settings.relative_decay / self._clock.length ** (0.5 * self._by_tensor)

    def start(self, where: np.ndarray, rms: np.ndarray, unit: np.ndarray) -> None:
        """Sets the starting values of `[members, params]`: whole members, or parameters that join a run under way."""
        settings, state, whole = self._settings, self.state, where.all(1)
        own_rates = np.array([param.lr for param in self._params], dtype=float)
        own_decays = np.array([param.weight_decay for param in self._params], dtype=float)
        has_own = ~np.isnan(own_rates)
        given = has_own | (settings.lr is not None)
        sizes = _starting_sizes(self._params, rms) if self._by_tensor else unit[:, None] + np.zeros_like(rms)
        size = typical(sizes, telling_sizes(self._params, sizes), USUAL_RMS) if self._by_tensor else unit
        factors = np.where(given, 1, sizes / size[:, None])
        start = Start(where, rms, unit, given, self._clock.length, settings.relative_lr * size, factors)
        for heuristic in self._heuristics:
            heuristic.start(start)
        np.copyto(state.lr, settings.lr or (has_own.all() and own_rates.max()) or start.lr, where=whole)
        relative = self._relative_decay / size
        np.copyto(state.weight_decay, relative if settings.weight_decay is None else settings.weight_decay, where=whole)
        decays = (settings.weight_decay is not None) | ~membership(self._params, "vector")
        np.copyto(state.rates, np.where(has_own, own_rates, state.lr[:, None] * start.factors), where=where)
        np.copyto(
            state.weight_decays,
            np.where(self._movable_decay, state.weight_decay[:, None] * decays, own_decays),
            where=where,
        )
        np.copyto(state.log_missed, self._logs()[_LR] * has_own, where=where)
        np.copyto(state.rms, rms, where=where)
        np.copyto(state.largest_rms, rms, where=where)
        self.rows.admit(np.zeros_like(rms))
        self.refresh()

    def measure(self, sums: np.ndarray, where: np.ndarray) -> None:
        """Notes the size of `[members, params]` weights, from the sampler's sums."""
        state, found = self.state, Sums(*sums.transpose(2, 0, 1))
        np.copyto(state.rms, np.sqrt(ratio(found.ww, found.size)), where=where)
        np.maximum(state.largest_rms, state.rms, out=state.largest_rms)

    def _logs(self) -> np.ndarray:
        """`[prefixes, members, params]`."""
        return self.state.log_multipliers @ self._shared_of + (self.state.tensor_logs @ self._own_of).transpose(2, 0, 1)

    @property
    def log_rate_moves(self) -> np.ndarray:
        """`[members, params]`: the log of each applied rate over its start."""
        return log_ratio(self.applied_rates, self.state.rates)

    def count_actions(self) -> int:
        return len(self.actions) + self.rows.count * len(self._own_actions)

    def moving_rate_of(self, param: int) -> np.ndarray:
        """`[actions]`: 1 for each entry of an action that multiplies this parameter's rate."""
        rows = np.zeros(self.rows.count)
        rows[np.flatnonzero(self.rows.indices == param)] = 1
        return np.concatenate([self._shared_of[_LR, :, param], np.outer(rows, self._own_of[:, _LR]).ravel()])

    def _start_of(self, prefix: Hyperparameter) -> np.ndarray:
        """`[members]`: the global starting value of what `prefix` multiplies."""
        settings = self._settings
        starts: dict[str, float | np.ndarray] = {
            "lr": self.state.lr,
            "momentum": 1 - settings.momentum,
            "gradient-accumulation": settings.starting_accumulation,
            "adam-beta-two": 1 - settings.adam_beta_two,
            "adam-eps": settings.adam_eps,
            "weight-decay": self.state.weight_decay,
            "grad-norm-clip": settings.grad_norm_clip or USUAL_CLIP,
        }
        return starts.get(prefix.name, prefix.multiplied_start) + np.zeros(len(self.state.lr))

    def move(self, moves: np.ndarray, moving: np.ndarray) -> None:
        """Applies `[members, actions]` log-factors. Only the `[members, params]` that are `moving` take their own.

        In a part of a split window only the global rate moves in full, so that a long run reacts sooner and drifts no
        further than a short one.
        """
        state, count, rows = self.state, len(self.actions), self.rows
        share, fading = self._clock.share[:, None], self._clock.fading[:, None]
        counted = np.where(self.is_rate, 1, share) * np.where(self._fades, fading, 1)
        shared = _within(moves[:, :count], -self._largest_move, self._largest_move) * counted
        state.log_multipliers = _within(state.log_multipliers + shared, -self._reach, self._reach)
        own = rows.scatter(moves[:, count:].reshape(len(moves), rows.count, len(self._own_actions)))
        for index, action in enumerate(self._own_actions):
            log, largest = state.tensor_logs[..., index], action.log_factors[-1]
            move = _within(own[..., index], -largest, largest) * (share * fading) * moving
            if action.name == "lr":
                self._move_rates(log, move, moving)
            else:
                log[:] = _within(log + move, -REACH, REACH)
        # A multiplier stops where its value does, so that the next move back has an effect.
        logs = state.log_multipliers = _within(state.log_multipliers, *self._action_limits)
        if "lr" not in self._settings.tensor_actions:
            np.minimum(logs, self._log_headroom.min(1, keepdims=True), out=logs, where=self.is_rate)
        self._work_out()

    def _move_rates(self, logs: np.ndarray, moves: np.ndarray, moving: np.ndarray) -> None:
        """Moves each tensor's own log multiplier of its rate, as far as the rate can follow."""
        total = self._logs()[_LR]
        made = np.minimum(_within(total + moves, *self._rate_limits), self._log_headroom) - total
        if self._by_tensor and any(self.is_rate):
            # The global rate takes over what their moves have in common, so that an idle or a new one follows them.
            common = ratio((made * moving).sum(1), moving.sum(1))[:, None]
            made -= common * moving
            self.state.log_multipliers += common * self.is_rate
        logs += made

    def refresh(self) -> None:
        """Works out what follows from the state, and sets what lives in the model."""
        state, prefixes = self.state, [PREFIXES[name] for name in _IN_PARAMETERS]
        starts = np.array([self._start_of(prefix)[:, None] + np.zeros_like(state.rates) for prefix in prefixes])
        starts[_LR], starts[_DECAY] = state.rates, state.weight_decays
        self._of_params = Range.of(prefixes, starts)
        self._rate_limits = self._of_params.log_limits()[:, _LR] + state.log_missed
        prefixes = [action.prefix for action in self.actions]
        self._of_actions = Range.of(prefixes, np.array([self._start_of(prefix) for prefix in prefixes]))
        limited = [action.scope is None and action.prefix.name not in _NO_SINGLE_RANGE for action in self.actions]
        self._action_limits = np.where(limited, self._of_actions.log_limits().swapaxes(1, 2), [[[-np.inf]], [[np.inf]]])
        self.rows.refresh()
        self._work_out()

    def _work_out(self) -> None:
        """The part of `refresh` that moves change."""
        state, logs = self.state, self._logs()
        if self._by_tensor:
            # Such a pull does not ease as a tensor shrinks, so a raised one would go on to erase it.
            np.minimum(logs[_DECAY], 0, out=logs[_DECAY], where=state.rms < state.largest_rms)
        unlimited = state.rates + np.inf
        adjusted = Adjustment(self._clock.length, logs[_DECAY], unlimited, np.zeros(unlimited.shape), unlimited.copy())
        for heuristic in self._heuristics:
            heuristic.adjust(adjusted)
        logs[_DECAY] = adjusted.log_weight_decay * self._movable_decay
        logs[_LR] -= state.log_missed
        values = self.values = dict(zip(_IN_PARAMETERS, self._of_params.at(logs), strict=True))
        # A starting rate is never overruled.
        ceiling = np.maximum(adjusted.highest_rate, state.rates)
        headroom = np.divide(ceiling, state.rates, out=state.rates + np.inf, where=state.rates > 0)
        self._log_headroom = np.log(headroom) + state.log_missed
        self._multiplier = np.exp(adjusted.log_multiplier)
        values["lr"] = np.minimum(values["lr"], ceiling) * self._multiplier
        if self._by_tensor and self._settings.weight_decay is None:
            # The pull on a tensor then keeps its proportion to the update, whatever the size of the weights.
            size = ratio(self._relative_decay, state.weight_decay)[:, None]
            own_size = ratio(size + np.zeros(state.rms.shape), state.rms + values["lr"])
            np.multiply(values["weight-decay"], own_size, out=values["weight-decay"], where=self._movable_decay)
        self.applied_rates = np.minimum(values["lr"], adjusted.highest_applied_rate)
        self.accumulation = np.rint(values["gradient-accumulation"][:, 0])
        if len(state.lr) == 1:
            self._apply_to_model()

    def _apply_to_model(self) -> None:
        if self.dropouts.modules:
            self.dropouts.apply(self.state.log_multipliers)
        for index, action in enumerate(self.actions):
            if action.prefix.apply is not None:
                value = self._global_values().item(index)
                action.prefix.apply(self._model, 1 - value if action.prefix.complement else value)

    def _global_values(self) -> np.ndarray:
        """`[actions, members]`: the start times each action's own multiplier and that of its prefix's global action."""
        return self._of_actions.at(self._counted @ self.state.log_multipliers.T)

    def report(self) -> dict[str, np.ndarray]:
        """`[members]` for each action: the value in its scope, before the base schedule."""
        report = {}
        for action, inside, value in zip(self.actions, self._inside, self._global_values(), strict=True):
            name = action.prefix.name
            if name == "dropout":
                value = self.dropouts.report(self.state.log_multipliers)[action.name]
            elif name == "gradient-accumulation":
                value = self.accumulation.astype(int)
            elif action.scope is not None and inside.any():
                value = self.values[name][:, inside].max(1)
            elif name == "weight-decay" and (self._by_tensor or not self._movable_decay.any()):
                value = typical(self.values[name], self._sizes, 0)
            elif name == "lr":
                value = value * self._multiplier.max(1)
            report[action.name] = 1 - value if action.prefix.complement else value
        own = []
        for action in self._own_actions:
            values = self.rows.gather(self.values[action.name]).T
            names = _row_names(action.name, len(values))
            own.append(zip(names, 1 - values if action.prefix.complement else values, strict=True))
        return report | dict(chain.from_iterable(zip(*own, strict=True)))

"""The current hyperparameters of every member and parameter, and the moves that change them."""

import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from lhopt_env.observers.state import State, entry
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.control.dropout import Dropouts
from lhopt_env.optim.heuristics.base import Adjustment, Heuristic, Start
from lhopt_env.optim.params import Param, membership
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.actions import PREFIXES, Action, Hyperparameter

# How far a multiplier may stray, unless its value's own range is the only limit.
REACH = math.log(100)
USUAL_CLIP = 1.5
_UNLIMITED = ("lr", "adam-eps", "gradient-accumulation")
# These have a start for each parameter or module, or no range to stop at.
_NO_SINGLE_RANGE = ("dropout", "weight-decay", "grad-norm-clip")


class HyperparameterState(State):
    log_multipliers: np.ndarray = entry("actions")
    lr: np.ndarray = entry()
    """The global starting rate."""
    weight_decay: np.ndarray = entry()
    rates: np.ndarray = entry("params")
    """Each parameter's starting rate."""
    weight_decays: np.ndarray = entry("params")
    log_missed: np.ndarray = entry("params")
    """The moves of the rate from before a parameter joined with a rate of its own."""


def _bounded(prefix: Hyperparameter, start: np.ndarray, log: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(start * np.exp(log), np.minimum(prefix.low, start)), np.maximum(prefix.high, start))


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
        self._clock, self.actions = clock, settings.all_actions
        self._largest_move = np.array([action.log_factors[-1] for action in self.actions])
        self.is_rate = np.array([(action.prefix.name, action.scope) == ("lr", None) for action in self.actions])
        self._reach = np.array([np.inf if a.prefix.name in _UNLIMITED and not a.scope else REACH for a in self.actions])
        self._prefixes = np.array([action.prefix.name for action in self.actions])
        # Dropout lives in modules, not in parameters.
        self._inside = np.array(
            [membership(params, a.scope if a.prefix.name != "dropout" else None) for a in self.actions]
        )
        self._movable_decay = np.array([param.weight_decay is None for param in params])
        self.dropouts = Dropouts(model, self.actions)
        self.state = HyperparameterState(len(clock.length), actions=len(self.actions), params=len(params))
        self.values: dict[str, np.ndarray] = {}

    def start(self, where: np.ndarray, rms: np.ndarray, unit: np.ndarray) -> None:
        """Sets the starting values of `[members, params]`: whole members, or parameters that join a run under way."""
        settings, state, whole = self._settings, self.state, where.all(1)
        own_rates = np.array([param.lr for param in self._params], dtype=float)
        own_decays = np.array([param.weight_decay for param in self._params], dtype=float)
        has_own = ~np.isnan(own_rates)
        given = has_own | (settings.lr is not None)
        start = Start(where, rms, unit, given, self._clock.length, settings.relative_lr * unit, np.ones_like(rms))
        for heuristic in self._heuristics:
            heuristic.start(start)
        np.copyto(state.lr, settings.lr or (has_own.all() and own_rates.max()) or start.lr, where=whole)
        relative = settings.relative_decay / unit
        np.copyto(state.weight_decay, relative if settings.weight_decay is None else settings.weight_decay, where=whole)
        decays = (settings.weight_decay is not None) | ~membership(self._params, "vector")
        np.copyto(state.rates, np.where(has_own, own_rates, state.lr[:, None] * start.factors), where=where)
        np.copyto(
            state.weight_decays,
            np.where(self._movable_decay, state.weight_decay[:, None] * decays, own_decays),
            where=where,
        )
        np.copyto(state.log_missed, self._log_of("lr") * has_own, where=where)
        self.refresh()

    def _log_of(self, prefix: str) -> np.ndarray:
        """`[members, params]`."""
        return (self.state.log_multipliers * (self._prefixes == prefix)) @ self._inside

    def _start_of(self, prefix: Hyperparameter) -> np.ndarray:
        """`[members]`: the global starting value of what `prefix` multiplies."""
        settings = self._settings
        starts = {
            "lr": self.state.lr,
            "momentum": 1 - settings.momentum,
            "gradient-accumulation": settings.accumulation,
            "adam-beta-two": 1 - settings.adam_beta_two,
            "adam-eps": settings.adam_eps,
            "weight-decay": self.state.weight_decay,
            "grad-norm-clip": settings.grad_norm_clip or USUAL_CLIP,
        }
        return starts.get(prefix.name, prefix.multiplied_start) + np.zeros_like(self.state.lr)

    def move(self, moves: np.ndarray, share: np.ndarray) -> None:
        """Applies `[members, actions]` log-factors.

        In a part of a split window (`share` < 1) only the global rate moves in full, so that a long run reacts
        sooner and drifts no further than a short one.
        """
        state = self.state
        moves = np.clip(moves, -self._largest_move, self._largest_move) * np.where(self.is_rate, 1, share[:, None])
        state.log_multipliers = np.clip(state.log_multipliers + moves, -self._reach, self._reach)
        for action, log in zip(self.actions, state.log_multipliers.T, strict=True):
            # A multiplier stops where its value does, so that the next move back has an effect.
            if action.scope is None and action.prefix.name not in _NO_SINGLE_RANGE:
                start = self._start_of(action.prefix)
                log[:] = np.log(_bounded(action.prefix, start, log) / start)
                if action.prefix.name == "lr":
                    np.minimum(log, self._log_headroom, out=log)
        self.refresh()

    def refresh(self) -> None:
        """Works out what follows from the state, and sets what lives in the model."""
        state = self.state
        logs = {name: self._log_of(name) for name in PREFIXES if name != "dropout"}
        adjusted = Adjustment(
            self._clock.length,
            logs["weight-decay"],
            np.full_like(state.rates, np.inf),
            np.zeros_like(state.rates),
            np.zeros_like(state.rates),
            np.full_like(state.rates, np.inf),
        )
        for heuristic in self._heuristics:
            heuristic.adjust(adjusted)
        logs["weight-decay"] = adjusted.log_weight_decay * self._movable_decay
        logs["lr"] -= state.log_missed
        own = {"lr": state.rates, "weight-decay": state.weight_decays}
        for name, log in logs.items():
            start = own[name] if name in own else self._start_of(PREFIXES[name])[:, None]
            self.values[name] = _bounded(PREFIXES[name], start, log)
        # A starting rate is never overruled.
        ceiling = np.maximum(adjusted.highest_rate, state.rates)
        headroom = np.divide(ceiling, state.rates, out=np.full_like(ceiling, np.inf), where=state.rates > 0)
        self._log_headroom = (np.log(headroom) + state.log_missed).min(1)
        self._boost = np.exp(adjusted.log_boost)
        self.values["lr"] = np.minimum(self.values["lr"], ceiling) * self._boost
        self.applied_rates = np.minimum(self.values["lr"] / np.exp(adjusted.log_damping), adjusted.highest_applied_rate)
        self.accumulation = np.rint(self.values["gradient-accumulation"][:, 0])
        if len(state.lr) == 1:
            self.dropouts.apply(state.log_multipliers)
            for action in self.actions:
                if action.prefix.apply is not None:
                    value = self._global_value(action).item()
                    action.prefix.apply(self._model, 1 - value if action.prefix.complement else value)

    def _global_value(self, action: Action) -> np.ndarray:
        """`[members]`: the start times the action's own multiplier and that of its prefix's global action."""
        counted = [other.prefix is action.prefix and other.scope in (None, action.scope) for other in self.actions]
        return _bounded(action.prefix, self._start_of(action.prefix), self.state.log_multipliers @ counted)

    def report(self) -> dict[str, np.ndarray]:
        """`[members]` for each action: the value in its scope, before the base schedule."""
        report, dropout = {}, self.dropouts.report(self.state.log_multipliers)
        for action, inside in zip(self.actions, self._inside, strict=True):
            name = action.prefix.name
            limited = name == "weight-decay" and self._settings.most_decay is not None
            if name == "dropout":
                value = dropout[action.name]
            elif name == "gradient-accumulation":
                value = self.accumulation.astype(int)
            elif (action.scope is not None or limited) and inside.any():
                value = self.values[name][:, inside].max(1)
            else:
                value = self._global_value(action) * (self._boost.max(1) if name == "lr" else 1)
            report[action.name] = 1 - value if action.prefix.complement else value
        return report

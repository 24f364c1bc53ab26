"""The current hyperparameters of every member and param, and the moves that change them."""

import math
from collections.abc import Sequence

import numpy as np

from lhopt_env.observers.statistics import ratio
from lhopt_env.optim.inspection import FRESH_HEADROOM, Inspection
from lhopt_env.optim.ledger import Ledger
from lhopt_env.optim.lift import MOST_LIFT
from lhopt_env.optim.params import Param, membership
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.actions import PREFIXES, Action, parse_action

# In units of the weights' RMS. It is on the low side for every task, since too low a start is the cheaper fault.
STARTING_RATE = 0.01
# How far a multiplier may stray, where its prefix's range does not stop it sooner.
_REACH = {"lr": math.inf, "adam-eps": math.inf, "gradient-accumulation": math.inf}
_OTHER_REACH = math.log(100)
# A matrix is damped once its |g| |w| is this many times that of all others together. Less would touch healthy models.
DOMINANT = 1.5
MOST_DAMPING = 50
# A longer run than policies train on gives the same decay more steps to act in.
LONG_RUN, DISCOUNT_POWER = 3000, 1 / 3


class Hyperparameters:
    """Each action holds a log multiplier. A param's value is its start times the multipliers whose scope it lies in.

    After `refresh`, `values[prefix]` is `[members, params]` and holds what is multiplied: for a beta, `1 - beta`.
    """

    def __init__(self, params: Sequence[Param], members: int, budget: int, settings: OptimSettings) -> None:
        self._log_discount = DISCOUNT_POWER * math.log(max(1, budget / LONG_RUN))
        self._params, self._settings = params, settings
        self.actions = [parse_action(name) for name in settings.actions]
        self.largest_move = np.array([action.log_factors[-1] for action in self.actions])
        self.is_rate = np.array([(action.prefix.name, action.scope) == ("lr", None) for action in self.actions])
        # Dropout lives in modules, not in params.
        self._inside = [None if a.prefix.name == "dropout" else membership(params, a.scope) for a in self.actions]
        self._kept_decay = np.array([param.weight_decay is not None for param in params])
        self._matrices, self._hidden = ~membership(params, "vector"), membership(params, "hidden")
        each = (len(params),)
        per_slot = dict.fromkeys(("rates", "decays", "ceilings", "trained", "log_damping", "log_lift"), each)
        self.book = Ledger(members, log=(len(self.actions),), lr=(), decay=(), **per_slot)
        self.values: dict[str, np.ndarray] = {}

    def start(self, rows: np.ndarray, found: Inspection, params: slice = slice(None)) -> None:
        """Sets the starting values of some members, or of params that were added to a run under way."""
        settings, book = self._settings, self.book
        given = settings.lr or next((param.lr for param in self._params if param.lr), None)
        ceiling = found.ceiling[rows] * settings.protect_pretrained
        if params == slice(None):
            book.lr[rows] = given or np.minimum(STARTING_RATE * found.unit[rows], np.where(ceiling, ceiling, np.inf))
            relative = settings.relative_decay / found.unit[rows]
            book.decay[rows] = relative if settings.weight_decay is None else settings.weight_decay
        for index, param in list(enumerate(self._params))[params]:
            book.rates[rows, index] = book.lr[rows] if param.lr is None else param.lr
            if settings.balance_embeddings and param.role == "embedding" and param.lr is None:
                rms = np.sqrt(found.ww[rows, index] / max(1, param.size))
                # A pretrained table has had its steps.
                fresh = found.ceiling[rows] == 0
                book.rates[rows, index] *= np.where(fresh, np.sqrt(rms / found.unit[rows]).clip(0.3, 10), 1)
            decays = settings.weight_decay is not None or param.role != "vector"
            book.decays[rows, index] = book.decay[rows] * decays if param.weight_decay is None else param.weight_decay
            multiple, new = np.where(ceiling, found.multiple[rows, index], 1), found.fresh[rows, index]
            if not given:
                book.rates[rows, index] *= multiple
            # A starting rate that the user chose is not overruled.
            highest = np.maximum(ceiling * multiple * np.where(new, FRESH_HEADROOM, 1), book.rates[rows, index])
            book.ceilings[rows, index] = highest * (ceiling > 0)
            book.trained[rows, index] = (ceiling > 0) & ~new
        self.refresh()

    def _start_of(self, prefix: str) -> np.ndarray:
        """`[members]`: the global starting value of what `prefix` multiplies. Dropout's is each module's own."""
        settings = self._settings
        starts = {
            "lr": self.book.lr,
            "momentum": 1 - settings.momentum,
            "gradient-accumulation": settings.accumulation,
            "adam-beta-two": 1 - settings.adam_beta_two,
            "adam-eps": settings.adam_eps,
            "weight-decay": self.book.decay,
            "grad-norm-clip": settings.grad_norm_clip,
        }
        return starts[prefix] + np.zeros_like(self.book.lr)

    def _bounded(self, prefix: str, start: np.ndarray, log: np.ndarray) -> np.ndarray:
        low, high = PREFIXES[prefix].low, PREFIXES[prefix].high
        return np.minimum(np.maximum(start * np.exp(log), np.minimum(low, start)), np.maximum(high, start))

    def move(self, moves: np.ndarray, share: np.ndarray) -> None:
        """Applies `[members, actions]` log-factors.

        In a part of a split window (`share` < 1) only the global rate moves in full, so that a long run reacts
        sooner and drifts no further than a short one.
        """
        book = self.book
        book.log += np.clip(moves, -self.largest_move, self.largest_move) * np.where(self.is_rate, 1, share[:, None])
        for index, action in enumerate(self.actions):
            name, log = action.prefix.name, book.log[:, index]
            reach = _OTHER_REACH if action.scope else _REACH.get(name, _OTHER_REACH)
            log.clip(-reach, reach, out=log)
            # A multiplier stops where its value does, so that the next move back has an effect.
            if action.scope is None and name not in ("dropout", "weight-decay", "grad-norm-clip"):
                start = self._start_of(name)
                value = self._bounded(name, start, log)
                if name == "lr":
                    room = book.ceilings / np.where(book.rates > 0, book.rates, np.inf)
                    room = np.where(room > 0, room, np.inf).min(1)
                    value = np.minimum(value, start * room)
                log[:] = np.log(value / start)
        self.refresh()

    def damp(self, sensitivity: np.ndarray, rows: np.ndarray) -> None:
        """Divides a dominant matrix's rate by the square of its excess in `[members, params]` |g| |w|."""
        others = (sensitivity * self._matrices).sum(1, keepdims=True) - sensitivity
        excess = ratio(sensitivity * self._hidden, DOMINANT * others)
        self.book.log_damping[rows] = np.log(np.clip(excess**2, 1, MOST_DAMPING))[rows]

    def lift(self, moves: np.ndarray, learning: np.ndarray) -> None:
        """Applies `[members]` log-factors to the lift of the `[members, params]` that have had gradients."""
        book, trained = self.book, self.book.trained > 0
        # Fresh matrices start high, so they rise only where no trained one learns.
        rising = trained | ~(trained & learning & self._matrices).any(1, keepdims=True)
        moves = np.where(rising, moves[:, None], np.minimum(moves[:, None], 0))
        book.log_lift = np.clip(book.log_lift + moves * learning, 0, math.log(MOST_LIFT))

    def refresh(self) -> None:
        book = self.book
        logs = {prefix: np.zeros_like(book.rates) for prefix in PREFIXES if prefix != "dropout"}
        for index, (action, inside) in enumerate(zip(self.actions, self._inside, strict=True)):
            if inside is not None:
                logs[action.prefix.name] += book.log[:, index, None] * inside
        logs["weight-decay"] *= ~self._kept_decay
        if (most := self._settings.most_decay) is not None:
            log = logs["weight-decay"]
            logs["weight-decay"] = np.minimum(log, np.clip(log - self._log_discount, 0, math.log(most)))
        # Decay would wear away what a pretrained matrix knows.
        logs["weight-decay"] = np.where(book.trained, np.minimum(logs["weight-decay"], 0), logs["weight-decay"])
        # A lift is for learning faster, and not for shrinking faster.
        logs["weight-decay"] -= book.log_lift * ~self._kept_decay
        own = {"lr": book.rates, "weight-decay": book.decays}
        for prefix, log in logs.items():
            start = own[prefix] if prefix in own else self._start_of(prefix)[:, None]
            self.values[prefix] = self._bounded(prefix, start, log)
        self.values["lr"] = np.minimum(self.values["lr"], np.where(book.ceilings > 0, book.ceilings, np.inf))
        self.values["lr"] = self.values["lr"] * np.exp(book.log_lift)
        self.damped_rates = self.values["lr"] * np.exp(-book.log_damping)
        self.accumulation = np.rint(self.values["gradient-accumulation"][:, 0])

    def log_multiplier(self, action: Action) -> np.ndarray:
        """`[members]`: the action's own multiplier, with that of its prefix's global action."""
        counted = [other.prefix == action.prefix and other.scope in (None, action.scope) for other in self.actions]
        return self.book.log @ counted

    def _limits(self, prefix: str) -> bool:
        return prefix == "weight-decay" and self._settings.most_decay is not None

    def report(self, dropout: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`[members]` for each action: the value in its scope, before the base schedule."""
        report = {}
        for action, inside in zip(self.actions, self._inside, strict=True):
            name = action.prefix.name
            if inside is None:
                value = dropout[action.name]
            elif name == "gradient-accumulation":
                value = self.accumulation.astype(int)
            elif (action.scope is not None or self._limits(name)) and inside.any():
                value = self.values[name][:, inside].max(1)
            else:
                value = self._bounded(name, self._start_of(name), self.log_multiplier(action))
                value = value * np.exp(self.book.log_lift.max(1)) if name == "lr" else value
            report[action.name] = 1 - value if action.prefix.complement else value
        return report

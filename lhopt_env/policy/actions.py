"""What an action can move, and by how much."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from lhopt_env.names import unknown

_GENTLE = (3 / 4, 1, 4 / 3)
_FIRM = (1 / 2, 1, 2)


@dataclass(frozen=True)
class Hyperparameter:
    """A positive number that an agent moves by factors. Pass your own among the `actions`.

    Attributes:
        name: The action's name.
        factors: The discrete moves, rising, with 1 in the middle. The largest also bounds a continuous move.
        low: With `high`, its range. A start outside it is allowed, and can only move towards it.
        start: Its value at the start of a run.
        apply: Called as `apply(model, value)` at the start, at each decision and on resuming. It can set anything.
        complement: Whether a move multiplies `1 - value`, as for a beta. The range is then that of `1 - value`.
    """

    name: str
    factors: tuple[float, ...] = _GENTLE
    low: float = 0.0
    high: float = math.inf
    _: KW_ONLY
    start: float = 1.0
    apply: Callable[[Any, float], object] | None = None
    complement: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", factors := tuple(self.factors))
        if len(factors) < 3 or factors[0] <= 0 or sorted(factors) != list(factors) or factors[len(factors) // 2] != 1:
            raise ValueError(
                f"The factors of {self.name!r} must be positive and rising, with 1 in the middle: {factors}."
            )
        if not 0 < self.multiplied_start < math.inf:
            raise ValueError(f"Moves multiply {self.name!r}, so they could never change a start of {self.start!r}.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Gymnasium copies an environment's keywords, and `apply` must go on setting the user's own objects.
        return self

    @property
    def multiplied_start(self) -> float:
        return 1 - self.start if self.complement else self.start

    @property
    def log_factors(self) -> tuple[float, ...]:
        return tuple(map(math.log, self.factors))


PREFIXES = {
    prefix.name: prefix
    for prefix in (
        # Fourfold moves mend a start that is 1000x off in five windows; the small ones let the agent settle.
        Hyperparameter("lr", (1 / 4, 1 / 2, 4 / 5, 1, 5 / 4, 2, 4), 1e-10, 1e3),
        Hyperparameter("momentum", _GENTLE, 0.01, 0.7, start=0, complement=True),
        Hyperparameter("gradient-accumulation", _FIRM, 1, 64),
        Hyperparameter("adam-beta-two", _GENTLE, 1e-4, 0.2, start=0, complement=True),
        Hyperparameter("adam-eps", (1 / 4, 1, 4), 1e-16, 1e2),
        Hyperparameter("weight-decay", (2 / 3, 1, 3 / 2), 0, math.inf),
        Hyperparameter("grad-norm-clip", _GENTLE, 0, math.inf),
        Hyperparameter("dropout", _GENTLE, 0, 0.9),
    )
}
ALIASES = {"adam-beta-one": "momentum", "sgd-momentum": "momentum"}


@dataclass(frozen=True)
class Action:
    name: str
    prefix: Hyperparameter
    scope: str | None

    @property
    def log_factors(self) -> tuple[float, ...]:
        # A scope's rate is set against the global one, so it has less far to go.
        if self.prefix.name == "lr" and self.scope is not None:
            return (math.log(2 / 3), 0.0, math.log(3 / 2))
        return self.prefix.log_factors


def parse_action(name: str | Hyperparameter) -> Action:
    if isinstance(name, Hyperparameter):
        if name.apply is None or name.name in PREFIXES:
            raise ValueError(f"Your own action {name.name!r} needs a name of its own, and apply=, to set its value.")
        return Action(name.name, name, None)
    if not isinstance(name, str):
        raise ValueError(f"An action must be a name or a Hyperparameter, not {name!r:.80}.")
    for spelling in (*PREFIXES, *ALIASES):
        prefix = PREFIXES[ALIASES.get(spelling, spelling)]
        if name == spelling:
            return Action(name, prefix, None)
        if name.startswith(f"{spelling}-"):
            if prefix.name == "gradient-accumulation":
                raise ValueError(f"The action {name!r} has a scope, but gradient-accumulation is always global.")
            return Action(name, prefix, name.removeprefix(f"{spelling}-"))
    raise unknown("prefix in the action", name, (*PREFIXES, *ALIASES))

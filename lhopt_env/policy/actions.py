"""What an action can move, and by how much."""

import math
from dataclasses import dataclass

from lhopt_env.names import unknown


@dataclass(frozen=True)
class Prefix:
    """A hyperparameter. A move multiplies its value, or `1 - value` if it is a `complement`."""

    name: str
    factors: tuple[float, ...]
    """The discrete moves, rising, with 1 in the middle. The largest also bounds a continuous move."""
    low: float
    high: float
    """The range of what is multiplied. A start outside it is allowed, and can only move towards it."""
    complement: bool = False

    @property
    def log_factors(self) -> tuple[float, ...]:
        return tuple(map(math.log, self.factors))


_GENTLE = (3 / 4, 1, 4 / 3)
_FIRM = (1 / 2, 1, 2)

PREFIXES = {
    prefix.name: prefix
    for prefix in (
        # Fourfold moves mend a start that is 1000x off in five windows; the small ones let the agent settle.
        Prefix("lr", (1 / 4, 1 / 2, 4 / 5, 1, 5 / 4, 2, 4), 1e-10, 1e3),
        Prefix("momentum", _GENTLE, 0.01, 0.7, complement=True),
        Prefix("gradient-accumulation", _FIRM, 1, 64),
        Prefix("adam-beta-two", _GENTLE, 1e-4, 0.2, complement=True),
        Prefix("adam-eps", (1 / 4, 1, 4), 1e-16, 1e2),
        Prefix("weight-decay", (2 / 3, 1, 3 / 2), 0, math.inf),
        Prefix("grad-norm-clip", _GENTLE, 0, math.inf),
        Prefix("dropout", _GENTLE, 0, 0.9),
    )
}
ALIASES = {"adam-beta-one": "momentum", "sgd-momentum": "momentum"}


@dataclass(frozen=True)
class Action:
    name: str
    prefix: Prefix
    scope: str | None

    @property
    def log_factors(self) -> tuple[float, ...]:
        # A scope's rate is set against the global one, so it has less far to go.
        if self.prefix.name == "lr" and self.scope is not None:
            return (math.log(2 / 3), 0.0, math.log(3 / 2))
        return self.prefix.log_factors


def parse_action(name: str) -> Action:
    for spelling in (*PREFIXES, *ALIASES):
        prefix = PREFIXES[ALIASES.get(spelling, spelling)]
        if name == spelling:
            return Action(name, prefix, None)
        if name.startswith(f"{spelling}-"):
            if prefix.name == "gradient-accumulation":
                raise ValueError(f"The action {name!r} has a scope, but gradient-accumulation is always global.")
            return Action(name, prefix, name.removeprefix(f"{spelling}-"))
    raise unknown("prefix in the action", name, (*PREFIXES, *ALIASES))

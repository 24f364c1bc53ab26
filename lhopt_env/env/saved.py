"""A saved moment of an environment."""

import copy
from typing import Any

from lhopt_env.env.run import with_gradients
from lhopt_env.env.settings import EnvSettings


class Saved:
    """What `snapshot()` returns. It lives in memory, and can be restored any number of times."""

    @with_gradients
    def __init__(self, state: Any, settings: EnvSettings, members: int | None = None) -> None:
        self._state, self._settings, self._members = copy.deepcopy(state), settings, members

    @staticmethod
    @with_gradients
    def load(saved: Any, settings: EnvSettings, members: int | None = None) -> Any:
        """A new copy of the state, for an environment of these settings and, if it is a population, this size."""
        if not isinstance(saved, Saved):
            raise TypeError(f"restore() takes what snapshot() returned, not a {type(saved).__name__}.")
        if saved._members != members:
            kinds = ("one environment" if n is None else f"a population of {n}" for n in (saved._members, members))
            raise ValueError("This snapshot is of {}, and cannot be restored in {}.".format(*kinds))
        for name, value in settings:
            if getattr(saved._settings, name) != value:
                raise ValueError(f"This snapshot is of an environment with another setting of {name!r}.")
        return copy.deepcopy(saved._state)

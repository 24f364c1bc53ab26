"""The heuristics that the settings ask for."""

from collections.abc import Sequence
from typing import cast

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.base import Heuristic
from lhopt_env.optim.heuristics.pretrained import Pretrained
from lhopt_env.optim.heuristics.repeats import Repeats
from lhopt_env.optim.heuristics.tables import PretrainedTables
from lhopt_env.optim.params import Param
from lhopt_env.optim.settings import OptimSettings


def heuristics_for(params: Sequence[Param], members: int, settings: OptimSettings) -> list[Heuristic]:
    repeats = Repeats(params, members, settings) if "inputs" in settings.needs else None
    pretrained = Pretrained(params, members, settings, repeats)
    tables = PretrainedTables(params, members, pretrained) if settings.protect_pretrained else None
    chosen = (repeats, pretrained, tables)
    return [heuristic for heuristic in chosen if heuristic is not None]


def repeats_of(core: InnerOptimizer) -> Repeats | None:
    """Whoever makes the forward pass shows it each step's examples."""
    return cast(Repeats | None, core.heuristics.get(Repeats.name))

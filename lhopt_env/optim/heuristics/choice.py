"""The heuristics that the settings ask for."""

from collections.abc import Sequence
from typing import cast

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.base import Heuristic
from lhopt_env.optim.heuristics.pretrained import Pretrained
from lhopt_env.optim.heuristics.rates import DominantDamping, EmbeddingBalance, WeightDecayLimit, WeightDecayRelief
from lhopt_env.optim.heuristics.repeats import Repeats
from lhopt_env.optim.heuristics.tables import PretrainedTables
from lhopt_env.optim.params import Param
from lhopt_env.optim.settings import OptimSettings


def heuristics_for(params: Sequence[Param], members: int, settings: OptimSettings) -> list[Heuristic]:
    constants = settings.heuristics
    repeats = Repeats(params, members, constants) if "inputs" in settings.needs else None
    pretrained = Pretrained(params, members, settings, repeats)
    chosen = [
        repeats,
        WeightDecayLimit(settings.most_decay, constants) if settings.most_decay else None,
        WeightDecayRelief(params, members, constants.most_growth) if constants.most_growth else None,
        pretrained,
        PretrainedTables(params, members, pretrained, constants) if settings.protect_pretrained else None,
        EmbeddingBalance(params, pretrained, constants) if settings.balance_embeddings else None,
        DominantDamping(params, members, constants) if settings.damp_dominant else None,
    ]
    return [heuristic for heuristic in chosen if heuristic is not None]


def repeats_of(core: InnerOptimizer) -> Repeats | None:
    """Whoever makes the forward pass shows it each step's examples."""
    return cast(Repeats | None, core.heuristics.get(Repeats.name))

"""The history of a single run: an entry for each decision, and the windows between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.params import plain_path

Entry = dict[str, Any]


def tensor_names(core: InnerOptimizer) -> list[str]:
    return [plain_path(p.names[0]) if p.names else f"parameter {index}" for index, p in enumerate(core.params)]


def hyperparameters(core: InnerOptimizer) -> dict[str, float]:
    return {name: value.item(0) for name, value in core.hyper.report().items()}


def rates(core: InnerOptimizer, member: int = 0, factor: float = 1.0) -> dict[str, float]:
    """By name, of the tensors that have been updated. With the base schedule's `factor` they are those in force."""
    values, updates = (core.hyper.applied_rates[member] * factor).tolist(), core.updater.state.count[member].tolist()
    return {name: rate for name, rate, count in zip(tensor_names(core), values, updates, strict=True) if count}


def schedule_now(core: InnerOptimizer) -> np.ndarray:
    """`[members]`: the base schedule's factor at the next step, or at the last one of a run that has just ended."""
    return np.where(core.clock.finished, core.clock.schedule(), core.clock.schedule(1))


def window_loss(core: InnerOptimizer) -> float | None:
    series = core.trends.loss
    return float(series.mean[0]) if series.seen[0] else None


def decide(core: InnerOptimizer, observation: np.ndarray, moves: np.ndarray) -> Entry:
    """Makes a decision, and returns its entry."""
    loss, names = window_loss(core), core.statistics.layout.names(core.hyper.rows.count)
    core.decide(moves[None], np.ones(1, dtype=bool))
    return {
        "step": int(core.clock.state.steps[0]),
        "progress": float(core.clock.progress[0]),
        "loss": loss,
        "observation": dict(zip(names, observation.tolist(), strict=True)),
        "moves": moves.tolist(),
        "hyperparameters": hyperparameters(core),
        "rates": rates(core),
        "schedule": schedule_now(core).item(),
    }


def windows(core: InnerOptimizer, history: Sequence[Entry]) -> list[Entry]:
    """For `plots.draw`. A decision's values hold until the next one, and a window's "rates" are those at its end."""
    now = {"step": int(core.clock.state.steps[0]), "loss": window_loss(core), "schedule": schedule_now(core).item()}
    return [
        {
            "steps": end["step"],
            "loss": end["loss"],
            "validation": end.get("validation"),
            "hyperparameters": start["hyperparameters"],
            # The entries of a state of an earlier release have none.
            "rates": {name: rate * end["schedule"] for name, rate in start.get("rates", {}).items()},
        }
        for start, end in zip(history, [*history[1:], now], strict=False)
    ]

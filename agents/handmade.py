"""Hand-made agents: the schedules that people write, as something that acts in the environment."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lhopt_env.env.settings import EnvSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.optim.control.clock import Windows

Decide = Callable[[np.ndarray, dict[str, Any]], np.ndarray]
"""From an observation and its info to a log-factor per action."""


@dataclass(frozen=True)
class Handmade:
    start: Callable[[EnvSettings, int, int], Decide]
    """From the settings, the budget and a seed to one episode's decisions."""
    settings: dict[str, Any] = field(default_factory=dict)


def _move_rate(settings: EnvSettings, log_factor: float) -> np.ndarray:
    return np.array([log_factor if name == "lr" else 0.0 for name in Spaces(settings).action_names])


def neutral(settings: EnvSettings, budget: int, seed: int) -> Decide:
    """Changes nothing, which leaves the base schedule."""
    return lambda observation, info: _move_rate(settings, 0.0)


def random(settings: EnvSettings, budget: int, seed: int) -> Decide:
    """Picks each discrete move with equal probability."""
    spaces = Spaces(settings.model_copy(update={"action_type": "discrete"}))
    spaces.action.seed(seed)
    return lambda observation, info: spaces.moves(spaces.action.sample())[0]


def cosine(settings: EnvSettings, budget: int, seed: int) -> Decide:
    """Follows half a cosine from the starting rate to zero, taken at the middle of each window."""
    ends = Windows(budget, settings).ends / budget
    levels = np.cos(np.pi / 2 * (ends[:-1] + ends[1:]) / 2).clip(1e-3) ** 2
    moves = iter(np.diff(np.log(levels), prepend=0))
    return lambda observation, info: _move_rate(settings, next(moves))


def plateau(settings: EnvSettings, budget: int, seed: int) -> Decide:
    """Halves the rate when two windows in a row bring no new lowest training loss."""
    best, waited = math.inf, 0

    def decide(observation: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        nonlocal best, waited
        best, waited = (info["loss"], 0) if info["loss"] < best else (best, waited + 1)
        return _move_rate(settings, -math.log(2) if waited and waited % 2 == 0 else 0.0)

    return decide


AGENTS = {
    "neutral": Handmade(neutral),
    "random": Handmade(random),
    # These two bring their own decay.
    "cosine": Handmade(cosine, {"decay": 0.0}),
    "plateau": Handmade(plateau, {"decay": 0.0}),
}

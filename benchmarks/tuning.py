"""Choosing a peer's settings: a grid that widens, and an Optuna search."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from lhopt_env.benchmarks.peers import optional
from lhopt_env.benchmarks.runner import Runner
from lhopt_env.benchmarks.runs import Outcome, Run

# A tuple's later entries break the ties of its first.
Cost = TypeVar("Cost", float, tuple[float, float])

BASE_RATE = 1e-3
# Costs that are nearer than this share differ by the rounding of float32, and say nothing of which way is down.
LEVEL = 1e-6
TRIALS = 12
# Each is searched on a log scale. The betas are searched as 1 - beta.
SEARCH_SPACE = {
    "lr": (1e-4, 1e-1),
    "beta1": (0.02, 0.5),
    "beta2": (1e-3, 0.1),
    "decay": (1e-3, 0.3),
    "warmup": (0.01, 0.4),
}


def rate(index: int) -> float:
    return BASE_RATE * 2.0**index


def nearest_index(lr: float) -> int:
    return round(math.log2(lr / BASE_RATE))


def mean_loss(outcomes: Sequence[Outcome]) -> float:
    """Infinite if any run diverged."""
    return sum(math.inf if outcome.loss is None else outcome.loss for outcome in outcomes) / len(outcomes)


async def widen(
    cost: Callable[[int], Awaitable[Cost]], start: int, lowest: int = -20, highest: int = 20
) -> tuple[int, dict[int, Cost]]:
    """The best point of a grid that grows from `start`, and the cost of each point tried.

    It grows until the cost has risen on both sides of the best, so it crosses a flat stretch, such as that of rates
    too low to move a weight. A tie goes to the point nearest the start. While all diverge it moves down.
    """
    costs: dict[int, Cost] = {}
    best = start = min(max(start, lowest), highest)
    level = [start]
    while wanted := [i for i in range(min(level) - 1, max(level) + 2) if i not in costs and lowest <= i <= highest]:
        costs |= zip(wanted, await asyncio.gather(*map(cost, wanted)), strict=True)
        best = min(costs, key=lambda index: (costs[index], abs(index - start)))
        level = [index for index in costs if np.allclose(costs[index], costs[best], rtol=LEVEL, atol=0)]
        if costs[best] == math.inf:
            level = [best := min(costs)]
    return best, dict(sorted(costs.items()))


def at_rate(run: Run, index: int) -> Run:
    return replace(run, settings={**run.settings, "lr": rate(index)})


async def tune_rate(runner: Runner, run: Run, start: float, seeds: Sequence[int]) -> tuple[Run, int]:
    """`run` at its best rate, and the runs that finding it took."""

    async def cost(index: int) -> float:
        return mean_loss(await runner.outcomes(at_rate(run, index), seeds))

    best, costs = await widen(cost, nearest_index(start))
    return at_rate(run, best), len(costs) * len(seeds)


async def search(runner: Runner, run: Run, seeds: Sequence[int]) -> tuple[Run, int]:
    """`run` with the best of Optuna's trials, the first of which is `run` itself, and the runs that they took."""
    # The winner is cached too, since another version of Optuna would draw other trials.
    cache, key = runner.caches[run.task], f"search of {TRIALS} in {SEARCH_SPACE} on {list(seeds)} from {run.key}"
    if cache.get(key) is None:
        cache.put(key, await _best_trial(runner, run, seeds))
    return replace(run, settings=cache.get(key)), TRIALS * len(seeds)


def _flip(name: str, value: float) -> float:
    return 1 - value if name.startswith("beta") else value


async def _best_trial(runner: Runner, run: Run, seeds: Sequence[int]) -> dict[str, Any]:
    optuna = optional("optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # The sampler's default of ten random trials would leave it two to learn from them.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5))
    first = {name: min(max(_flip(name, run.settings[name]), low), high) for name, (low, high) in SEARCH_SPACE.items()}
    study.enqueue_trial(first)
    tried = []
    for _ in range(TRIALS):
        trial = study.ask()
        drawn = {name: trial.suggest_float(name, *bounds, log=True) for name, bounds in SEARCH_SPACE.items()}
        tried.append(run.settings | {name: float(f"{_flip(name, value):.4g}") for name, value in drawn.items()})
        study.tell(trial, mean_loss(await runner.outcomes(replace(run, settings=tried[-1]), seeds)))
    return tried[study.best_trial.number]

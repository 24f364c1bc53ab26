"""Measures the references of `LHOptMini-v0`'s scores, and replaces the stored ones."""

import json
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from lhopt_env.agents.workers import open_workers
from lhopt_env.env.population import Population
from lhopt_env.env.rewards import gain
from lhopt_env.env.scores import REFERENCES, SCORED
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.files import write_atomically
from lhopt_env.policy.actions import PREFIXES
from lhopt_env.tasks.family import HELD_OUT_SEEDS
from lhopt_env.tasks.mini import BY_JOB
from lhopt_env.tasks.registry import find_task

MEMBERS = 64
# The best setting is chosen on the first, and measured on the second. Scored episodes have seeds of neither.
SEARCH_SEEDS = range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + MEMBERS)
MEASURING_SEEDS = range(SEARCH_SEEDS.stop, SEARCH_SEEDS.stop + 4 * MEMBERS)


class FixedRuns:
    """Whole episodes of the neutral action, side by side."""

    def __init__(self, members: int) -> None:
        self._population = Population(members, PopulationSettings.parse(**SCORED))

    def gains(self, name: str, setting: dict[str, Any], seeds: range) -> np.ndarray:
        """`[seeds]`."""
        population, gains = self._population, list[float]()
        # Under its own name the task would ask for the references that are being made.
        own = {"task": replace(find_task(name), name="unscored"), "reward": "terminal"}
        population.configure(PopulationSettings.parse(**SCORED | setting | own))
        neutral = np.tile(population.spaces.neutral, (population.members, 1))
        for first in range(0, len(seeds), population.members):
            population.reset(seeds[first : first + population.members])
            steps = [population.step(neutral, freeze=True)]
            while not steps[-1].terminated.all():
                steps.append(population.step(neutral, freeze=True))
            gains += map(gain, np.sum([step.rewards for step in steps], 0))
        return np.array(gains)


def _setting(point: tuple[int, ...]) -> dict[str, Any]:
    """The rate and 1 - momentum in steps of √2, and the accumulation in steps of 2, as far as an agent can go."""
    rate, mix, accumulation = point
    return {
        "lr": float(f"{0.05 * 2 ** (rate / 2):.2g}"),
        "momentum": round(1 - min(max(0.1 * 2 ** (mix / 2), PREFIXES["momentum"].low), PREFIXES["momentum"].high), 3),
        "accumulation": 2 ** max(accumulation, 0),
    }


def best_setting(runs: FixedRuns, name: str) -> dict[str, Any]:
    """Climbs until no neighbour on the grid is better."""

    @cache
    def mean_gain(**setting: Any) -> float:
        # With the neutral action, decisions only take time.
        return runs.gains(name, setting | {"decisions": 4}, SEARCH_SEEDS).mean()

    moves = [(0, 0, 0), *((*pair, 0) for pair in product((-1, 0, 1), repeat=2)), (0, 0, 1), (1, 0, 1), (0, 0, -1)]
    point, before = (0, 0, 0), None
    while point != before:
        neighbours = (tuple(np.add(point, move).tolist()) for move in moves)
        before, point = point, max(neighbours, key=lambda each: mean_gain(**_setting(each)))
    return _setting(point)


def probe(name: str, setting: dict[str, Any]) -> float:
    """One episode's result. It changes if the job, the rule or the id's settings do."""
    return FixedRuns(1).gains(name, setting, range(1)).item()


def measure_job(names: tuple[str, ...]) -> dict[str, Any]:
    runs = FixedRuns(MEMBERS)
    setting = best_setting(runs, names[0])
    best = round(runs.gains(names[0], setting, MEASURING_SEEDS).mean(), 4)
    shared = {"best": best, "setting": setting, "probe": round(probe(names[0], setting), 4)}
    return {name: {"neutral": round(runs.gains(name, {}, MEASURING_SEEDS).mean(), 4)} | shared for name in names}


def main() -> None:
    with open_workers(None) as pool:
        references = {name: each for job in pool.map(measure_job, BY_JOB) for name, each in job.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in references.items())
    write_atomically(REFERENCES, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    print(f"Wrote {REFERENCES}")


if __name__ == "__main__":
    main()

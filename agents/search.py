"""Searches the constants of the controller that policies imitate: `python -m lhopt_env.agents.search`.

It is an evolution strategy with mirrored pairs (Salimans et al. 2017). A cohort shares its task, weights and batches,
and each member keeps one set of constants for a whole run, which tells them apart far sooner than PPO's noise at each
decision would.
"""

import argparse
import dataclasses
import json
import time
from typing import Any

import gymnasium as gym
import numpy as np

from lhopt_env import Family, Task
from lhopt_env.agents.plan import with_recipes
from lhopt_env.agents.process import prepare_process
from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.teacher import CONSTANTS, teach
from lhopt_env.integrations.sb3 import standardise
from lhopt_env.policy.layout import Layout
from lhopt_env.tasks.registry import task_source

MEMBERS, LONGEST_RUN = 16, 1200
STEP = 0.18
# A cohort counts for more where the constants matter more: by this power of its spread of log losses, up to a limit.
USUAL_SPREAD, SPREAD_POWER, MOST_SPREAD = 0.02, 0.15, 8


def search(recipe: Recipe, minutes: float, cohorts: float = np.inf) -> dict[str, float]:
    """The mean of the constants over the second half of the search."""
    source, layout, rng = task_source(recipe.task or None), Layout(recipe), np.random.default_rng(recipe.seed)

    def draw(rng: np.random.Generator) -> Task:
        task = source if isinstance(source, Task) else source(rng)
        # A bad starting rate would add the same noise to all constants.
        return dataclasses.replace(task, lr=None, steps=min(task.steps, LONGEST_RUN))

    own: dict[str, Any] = {"task": Family(draw), "action_type": "continuous", "shared": True}
    envs = gym.make_vec(gym.spec("LHOpt-v0"), MEMBERS, **recipe.env_keywords("cpu") | own)
    centre, distances = np.array([(recipe.teacher.get(name, c), d) for name, (c, d) in CONSTANTS.items()]).T
    observations, path, end = envs.reset(seed=recipe.seed)[0], list[np.ndarray](), time.monotonic() + 60 * minutes
    while not path or (len(path) < cohorts and time.monotonic() < end):
        noise = rng.normal(size=(MEMBERS // 2, len(centre)))
        noise = np.concatenate([noise, -noise])
        constants = dict(zip(CONSTANTS, (centre + distances * noise).T, strict=True))
        returns, living = np.zeros(MEMBERS), np.ones(MEMBERS, dtype=bool)
        while living.any():
            moves = teach(observations, layout.observers, layout.actions, recipe.imitate or 0.06, constants)
            observations, rewards, terminated, truncated, _ = envs.step(np.clip(moves / layout.largest(0), -1, 1))
            returns, living = returns + rewards * living, living & ~(terminated | truncated)
        spread = np.subtract(*np.quantile(returns, (0.75, 0.25))) / 1.35 + 0.1 * USUAL_SPREAD
        weight = min(spread / USUAL_SPREAD, MOST_SPREAD) ** SPREAD_POWER
        path.append(centre := centre + STEP * weight * distances * (noise.T @ standardise(returns)) / MEMBERS)
    return dict(zip(CONSTANTS, np.mean(path[len(path) // 2 :], axis=0).round(3).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="shampoo")
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    prepare_process()
    values = with_recipes({"recipe": options.recipe})
    recipe = Recipe.parse(**{key: value for key, value in values.items() if key in Recipe.model_fields})
    print(json.dumps(search(recipe, options.minutes), indent=1))


if __name__ == "__main__":
    main()

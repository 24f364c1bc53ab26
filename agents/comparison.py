"""Tells whether further training made a policy better than its start."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from scipy import stats

from lhopt_env.agents.episodes import TRAINING_SEEDS
from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.rollout import play
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.registry import draw, task_source

SEEDS = 12


def _gain(recipe: Recipe, device: str, start: Policy, trained: Policy, index: int) -> float:
    """log(the start's final loss / the trained policy's), on the same task, weights and batches."""
    seed = TRAINING_SEEDS + index
    keywords = recipe.job_keywords(device) | recipe.draw(np.random.default_rng(seed))
    # Each policy is judged under its own rule.
    keywords.pop("rule", None)
    keywords["task"] = draw(task_source(keywords["task"]), seed)
    return play(agent=trained, seed=seed, **keywords).score - play(agent=start, seed=seed, **keywords).score


def summarise(gains: list[float]) -> dict[str, Any]:
    """The geometric mean of the ratio of the losses, with Student's 95% interval."""
    mean, reach = np.mean(gains), stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    ratio, low, high = np.exp([-mean, -mean - reach, -mean + reach]).tolist()
    return {"seeds": len(gains), "loss_ratio": ratio, "interval": [low, high], "better": high < 1}


def compare(workers: Executor, recipe: Recipe, device: str, start: Policy, trained: Policy) -> dict[str, Any]:
    jobs = [workers.submit(_gain, recipe, device, start, trained, index) for index in range(SEEDS)]
    return summarise([job.result() for job in jobs])


def verdict(comparison: dict[str, Any]) -> str:
    low, high = comparison["interval"]
    found = (
        f"On {comparison['seeds']} seeds not trained on, its final loss is {comparison['loss_ratio']:.3f} times the "
        f"start's (95% interval {low:.3f} to {high:.3f})."
    )
    if comparison["better"]:
        return f"The new policy is better than its start. {found}"
    worse = ": it is worse" if low > 1 else ", as far as these runs can tell"
    return f"The new policy is no better than its start{worse}. {found} Keep the start, or train for longer."

"""Plays a cohort's episodes with an exploring policy. This is a worker's job."""

import pickle
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lhopt_env.agents.recipe import Recipe
from lhopt_env.env.population import Population
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import draw, task_source

# Training draws its seeds below this, so those from here on are never trained on.
TRAINING_SEEDS = 2**31
# The first member makes no move, and the second makes the policy's own. They measure it, and are not learned from.
MEASURING = 2


class Episodes(NamedTuple):
    """One cohort's decisions, episode after episode. Episodes 2k and 2k + 1 are a pair, with opposite noise."""

    observations: np.ndarray
    """`[decisions, entries]`."""
    means: np.ndarray
    """`[decisions, actions]`: the policy's moves."""
    moves: np.ndarray
    """Those with the noise."""
    lengths: np.ndarray
    """`[episodes]`. A diverged member's is shorter."""
    returns: np.ndarray
    """`[episodes]`."""
    task: str
    gain: float
    """log(the final loss with no moves / that with the policy's)."""
    diverged: int
    steps: int


def deviations(layout: Layout, rows: int, noise: float) -> np.ndarray:
    """`[actions]`, of the exploring noise. An action with small moves would be at its bound all the time.

    The global rate moves all tensors at once, so half the noise changes the loss as much.
    """
    share = np.where(np.array(layout.action_names(rows)) == "lr", 1 / 2, 1)
    return np.minimum(noise * share, layout.largest(rows) / 2)


class Player:
    """A worker's environments. They last from cohort to cohort, and so do their tasks and their traced graphs."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe, self._device, self._layout = recipe, device, Layout(recipe)
        self._source = task_source(recipe.task)
        self._populations: dict[int, Population] = {}

    def _start(self, seed: int, drawn: dict[str, Any]) -> tuple[Population, str]:
        recipe, task, size = self._recipe, draw(self._source, seed), MEASURING + 2 * self._recipe.pairs
        weights = Job(task, seed).model.parameters() if recipe.per_tensor else ()
        rows = sum(weight.requires_grad and weight.numel() > 0 for weight in weights)
        own = {"task": task, "tensors": rows or None, "cohort_size": size, "shared": True} | drawn
        settings = PopulationSettings.parse(**recipe.env_keywords(self._device) | own)
        if rows not in self._populations:
            self._populations[rows] = Population(size, settings)
        self._populations[rows].configure(settings)
        return self._populations[rows], task.name

    def play(self, policy: Policy, index: int) -> Episodes:
        """The run's `index`-th cohort."""
        recipe, rng, policy = self._recipe, np.random.default_rng([self._recipe.seed, index]), policy.fork()
        seed = int(rng.integers(TRAINING_SEEDS))
        population, name = self._start(seed, recipe.draw(rng))
        observations, infos = population.reset([seed] * population.members)
        rows = self._layout.rows(observations.shape[1])
        largest, deviation = self._layout.largest(rows), deviations(self._layout, rows, recipe.noise)
        living, returns, record = np.ones(population.members, dtype=bool), np.zeros(population.members), []
        while living.any():
            means, noise = policy.act(observations), rng.normal(size=(recipe.pairs, 1, len(largest))) * deviation
            moves = means + np.pad((noise * [[1], [-1]]).reshape(-1, len(largest)), ((MEASURING, 0), (0, 0)))
            moves *= self._layout.worth_moving(observations) if policy.design.accumulates_for_cost else 1
            moves[0] = 0
            record.append((living, observations, means.astype(np.float32), moves.astype(np.float32)))
            observations, rewards, ended, *_, infos, _ = population.step(moves / largest, freeze=True)
            living, returns = ~ended, returns + rewards
        lived, *columns = (np.stack(column, axis=1)[MEASURING:] for column in zip(*record, strict=True))
        observations, means, moves = (column[lived] for column in columns)
        diverged, steps = sum(info["diverged"] for info in infos[MEASURING:]), sum(info["steps"] for info in infos)
        gain = float(returns[1] - returns[0])
        return Episodes(observations, means, moves, lived.sum(1), returns[MEASURING:], name, gain, diverged, steps)


@lru_cache(maxsize=1)
def _player(recipe: bytes, device: str) -> Player:
    return Player(pickle.loads(recipe), device)


def play_cohort(recipe: bytes, device: str, policy: Policy, index: int) -> Episodes:
    """`recipe` is pickled, so that a worker knows it again, with the user's own objects in it."""
    return _player(recipe, device).play(policy, index)

"""Plays a cohort's episodes with an exploring policy. This is a worker's job."""

import pickle
from collections.abc import Iterator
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
from lhopt_env.tasks.task import Task

# Training draws its seeds below this, so those from here on are never trained on.
TRAINING_SEEDS = 2**31
# The first member makes no move, and the second makes the policy's own. The others explore.
MEASURING = 2
# The deviation of the exploring noise on each move, as the log of a factor.
NOISE = 0.2
# The correlation of the noise from one decision to the next. A policy undoes a single nudge before the loss can show
# it. More than this would not tell the early moves from the late ones.
PERSISTENCE = 0.6


class Episodes(NamedTuple):
    """One cohort's decisions, episode after episode. After `MEASURING`, they come in pairs with opposite noise."""

    observations: np.ndarray
    """`[decisions, entries]`."""
    means: np.ndarray
    """`[decisions, actions]`: the policy's moves."""
    moves: np.ndarray
    """Those with the noise."""
    ahead: np.ndarray
    """`[decisions]`: the share of the run that is still to come."""
    lengths: np.ndarray
    """`[episodes]`. A diverged member's is shorter."""
    returns: np.ndarray
    """`[episodes]`."""
    task: str
    diverged: int
    """Of the `explored`."""
    steps: int

    @property
    def explored(self) -> int:
        return len(self.lengths) - MEASURING

    @property
    def gain(self) -> float:
        """log(the final loss with no moves / that with the policy's)."""
        return float(self.returns[1] - self.returns[0])


def deviations(layout: Layout, rows: int) -> np.ndarray:
    """`[actions]`, of the exploring noise. An action with small moves would be at its bound all the time.

    The global rate moves all tensors at once, so half the noise changes the loss as much.
    """
    share = np.where(np.array(layout.action_names(rows)) == "lr", 1 / 2, 1)
    return np.minimum(NOISE * share, layout.largest(rows) / 4)


def mirrored_noise(rng: np.random.Generator, pairs: int, actions: int) -> Iterator[np.ndarray]:
    """`[2 * pairs, actions]` for each decision: standard normal, and opposite within a pair."""
    noise = rng.normal(size=(pairs, 1, actions))
    while True:
        yield (noise * [[1], [-1]]).reshape(-1, actions)
        noise = PERSISTENCE * noise + (1 - PERSISTENCE**2) ** 0.5 * rng.normal(size=noise.shape)


class Player:
    """A worker's environments. They last from cohort to cohort, and so do their tasks and their traced graphs."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe, self._device, self._layout = recipe, device, Layout(recipe)
        self._source = task_source(recipe.task)
        self._populations: dict[int, Population] = {}

    def _start(self, seed: int, drawn: dict[str, Any]) -> tuple[Population, Task]:
        recipe, task, size = self._recipe, draw(self._source, seed), MEASURING + 2 * self._recipe.pairs
        weights = Job(task, seed).model.parameters() if recipe.per_tensor else ()
        rows = sum(weight.requires_grad and weight.numel() > 0 for weight in weights)
        own = {"task": task, "tensors": rows or None, "cohort_size": size, "shared": True} | drawn
        settings = PopulationSettings.parse(**recipe.env_keywords(self._device) | own)
        if rows not in self._populations:
            self._populations[rows] = Population(size, settings)
        self._populations[rows].configure(settings)
        return self._populations[rows], settings.adapt(task)[0]

    def play(self, policy: Policy, index: int) -> Episodes:
        """The run's `index`-th cohort."""
        recipe, rng, policy = self._recipe, np.random.default_rng([self._recipe.seed, index]), policy.fork()
        seed = int(rng.integers(TRAINING_SEEDS))
        population, task = self._start(seed, drawn := recipe.draw(rng))
        observations, infos = population.reset([seed] * population.members)
        rows = self._layout.rows(observations.shape[1])
        largest, deviation = self._layout.largest(rows), deviations(self._layout, rows)
        living, returns, record = np.ones(population.members, dtype=bool), np.zeros(population.members), []
        noises = mirrored_noise(rng, recipe.pairs, len(largest))
        while living.any():
            means = policy.act(observations)
            moves = means + np.pad(next(noises) * deviation, ((MEASURING, 0), (0, 0)))
            moves *= self._layout.worth_moving(observations, policy.design.gated) > 0
            moves[0] = 0
            ahead = np.array(
                [1 - (each["steps"] + drawn["update_cost"] * each["updates"]) / task.steps for each in infos]
            )
            record.append((living, observations, *(part.astype(np.float32) for part in (means, moves, ahead))))
            observations, rewards, ended, *_, infos, _ = population.step(moves / largest, freeze=True)
            living, returns = ~ended, returns + rewards
        lived, *columns = (np.stack(column, axis=1) for column in zip(*record, strict=True))
        observations, means, moves, ahead = (column[lived] for column in columns)
        diverged, steps = sum(info["diverged"] for info in infos[MEASURING:]), sum(info["steps"] for info in infos)
        return Episodes(observations, means, moves, ahead, lived.sum(1), returns, task.name, int(diverged), int(steps))


@lru_cache(maxsize=1)
def _player(recipe: bytes, device: str) -> Player:
    return Player(pickle.loads(recipe), device)


def play_cohort(recipe: bytes, device: str, policy: Policy, index: int) -> Episodes:
    """`recipe` is pickled, so that a worker knows it again, with the user's own objects in it."""
    return _player(recipe, device).play(policy, index)

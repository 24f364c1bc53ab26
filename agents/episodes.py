"""Plays a cohort's episodes with a sampling policy. This is a worker's job."""

import pickle
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lhopt_env.agents.recipe import Recipe
from lhopt_env.env.rewards import Outcome, score
from lhopt_env.integrations.sb3 import WORST, CohortRanks, PopulationVecEnv, standardise
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.registry import task_source

STANDING_ENTRIES = 3
# Training draws its seeds below this, so those from here on are never trained on.
TRAINING_SEEDS = 2**31


class Episodes(NamedTuple):
    """One cohort's decisions, episode after episode. A diverged member's episode is shorter."""

    observations: np.ndarray
    """`[decisions, entries]`."""
    cohort_medians: np.ndarray
    """`[decisions, entries]`: the cohort's median observation at that decision. For the critic only."""
    standings: np.ndarray
    """`[decisions, STANDING_ENTRIES]`: the member's training loss against the cohort's. For the critic only."""
    actions: np.ndarray
    log_probabilities: np.ndarray
    lengths: np.ndarray
    """`[episodes]`."""
    rewards: np.ndarray
    """`[episodes]`: each is paid at its episode's end."""
    gain: float
    """log(final loss of the best yardstick / median final loss of the others)."""
    diverged: int
    steps: int


class Player:
    """A worker's environment. It lasts from cohort to cohort, and so do its tasks and its traced graphs."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self.recipe, size = recipe, recipe.cohort_size + recipe.yardsticks
        self._sources = {label: task_source(entry) for label, (entry, _) in recipe.mixture().items()}
        keywords = recipe.env_keywords(device)
        keywords["task"] = next(iter(self._sources.values()))
        self._population = PopulationVecEnv(size, cohort_size=size, **keywords)
        self._envs = CohortRanks(self._population, recipe.tail_weight, unranked=recipe.yardsticks, autoreset=False)

    def _yardstick_actions(self, decision: int) -> np.ndarray:
        """They take the rate's largest move 0, 1, -1, 2, -2... times, and then change nothing."""
        neutral = self._population.neutral_action
        actions = np.tile(neutral, (self.recipe.yardsticks, 1))
        for member in range(2 * decision + 1, len(actions)):
            rate = self._population.action_names.index("lr")
            actions[member, rate] = 2 * neutral[rate] if member % 2 else 0
        return actions

    def play(self, weights: dict[str, np.ndarray] | None, label: str, index: int) -> Episodes:
        """The run's `index`-th cohort, on an entry of the mixture. Without `weights` the teacher plays it."""
        recipe, envs, first = self.recipe, self._envs, self.recipe.yardsticks
        policy = recipe.make_teacher() if weights is None else Policy(recipe.policy_settings(), weights)
        rng = np.random.default_rng([recipe.seed, index])
        self._population.configure(task=self._sources[label], update_cost=float(rng.choice(recipe.update_costs)))
        envs.seed(int(rng.integers(TRAINING_SEEDS)))
        observations, infos = envs.reset(), envs.reset_infos
        before, members, done = np.zeros(envs.num_envs), np.arange(envs.num_envs), np.zeros(1, dtype=bool)
        record: list[tuple[Any, ...]] = []
        while not done.any():
            losses, sound = np.array([info["loss"] for info in infos]), [not info["diverged"] for info in infos]
            sound = sound if any(sound) else [True] * len(sound)
            middle = float(np.median(losses[sound]))
            leads = np.array([score(Outcome(middle, loss, 0, WORST, 0, False, False)) for loss in losses.tolist()])
            standings = np.stack([standardise(leads), before, np.arcsinh(20 * leads)], axis=1)
            before = standings[:, 0]
            log_odds = [np.log(p + 1e-30) for p in policy.probabilities(observations)]
            actions = np.stack([(odds + rng.gumbel(size=odds.shape)).argmax(1) for odds in log_odds], axis=1)
            actions[:first] = self._yardstick_actions(len(record))
            chances = sum(odds[members, chosen] for odds, chosen in zip(log_odds, actions.T, strict=True))
            seen = observations, np.broadcast_to(np.median(observations[sound], axis=0), observations.shape)
            observations, rewards, done, infos = envs.step(actions)
            record.append(([not info["frozen"] for info in infos], *seen, standings, actions, chances))
        lived, *columns = (np.stack(column, axis=1)[first:] for column in zip(*record, strict=True))
        observations, medians, standings, actions, chances = (column[lived] for column in columns)
        returns = [info["return"] for info in infos]
        return Episodes(
            observations,
            medians,
            standings.astype(np.float32),
            actions,
            chances,
            lengths=lived.sum(1),
            rewards=rewards[first:],
            gain=float(np.median(returns[first:]) - max(returns[:first])),
            diverged=sum(info["diverged"] for info in infos[first:]),
            steps=sum(info["steps"] for info in infos),
        )


@lru_cache(maxsize=1)
def _player(recipe: bytes, device: str) -> Player:
    return Player(pickle.loads(recipe), device)


def play_cohort(recipe: bytes, device: str, weights: dict[str, np.ndarray] | None, label: str, index: int) -> Episodes:
    """`recipe` is pickled, so that a worker knows it again, with the user's own objects in it."""
    return _player(recipe, device).play(weights, label, index)

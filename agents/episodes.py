"""Plays a cohort's episodes with a sampling policy, and scores them against each other. This is a worker's job."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lhopt_env.agents.recipe import Recipe
from lhopt_env.env.launcher import Launcher
from lhopt_env.env.rewards import Outcome, score
from lhopt_env.env.spaces import Spaces
from lhopt_env.policy.network import Policy

# In spreads of the cohort. The worst end reaches further, so that a wrecked run costs more than a lucky one earns.
WORST, BEST = -5.0, 2.5
# Differences of log loss well below this are not worth learning from.
SMALLEST_SPREAD = 0.002
STANDING_ENTRIES = 3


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
    """log(final loss of the neutral member / median final loss of the others)."""
    diverged: int
    steps: int


def standardise(scores: np.ndarray) -> np.ndarray:
    """Scores against their cohort, by median and quartiles, so that one wrecked run does not flatten the rest."""
    low, middle, high = np.quantile(scores, (0.25, 0.5, 0.75))
    return ((scores - middle) / ((high - low) / 1.35 + SMALLEST_SPREAD)).clip(WORST, BEST)


@lru_cache(maxsize=1)
def _launcher(recipe: Recipe, device: str) -> Launcher:
    return Launcher(recipe.env_settings(device))


def play_cohort(recipe: Recipe, device: str, weights: dict[str, np.ndarray], index: int) -> Episodes:
    """The run's `index`-th cohort. Its first member takes neutral actions, as a yardstick, and is not learned from."""
    rng = np.random.default_rng([recipe.seed, index])
    policy, launcher = Policy(recipe.policy_settings(), weights), _launcher(recipe, device)
    launcher.settings = launcher.settings.model_copy(update={"update_cost": float(rng.choice(recipe.update_costs))})
    spaces, size = Spaces(launcher.settings), recipe.cohort_size + 1
    runs = launcher.cohort([int(rng.integers(2**31))] * size, shared=True)
    returns, before, record = np.zeros(size), np.zeros(size), []
    while (living := ~np.concatenate([run.ended for run in runs])).any():
        observations = np.concatenate([run.optimizer.observe() for run in runs])
        losses = np.concatenate([run.optimizer.trends.loss.mean for run in runs])
        middle = float(np.median(losses[living]))
        leads = np.array([score(Outcome(middle, loss, 0, WORST, 0, False, False)) for loss in losses.tolist()])
        standings = np.stack([standardise(leads), before, np.arcsinh(20 * leads)], axis=1)
        before = standings[:, 0]
        log_odds = [np.log(p + 1e-30) for p in policy.probabilities(observations)]
        actions = np.stack([(odds + rng.gumbel(size=odds.shape)).argmax(1) for odds in log_odds], axis=1)
        actions[0] = spaces.neutral
        chances = sum(odds[np.arange(size), chosen] for odds, chosen in zip(log_odds, actions.T, strict=True))
        medians = np.broadcast_to(np.median(observations[living], axis=0), observations.shape)
        record.append((living, observations, medians, standings, actions, chances))
        moves = np.split(spaces.moves(actions, size), len(runs))
        returns += np.concatenate([run.advance(part) for run, part in zip(runs, moves, strict=True)])
    lived, *columns = (np.stack(column, axis=1)[1:] for column in zip(*record, strict=True))
    observations, medians, standings, actions, chances = (column[lived] for column in columns)
    return Episodes(
        observations,
        medians,
        standings.astype(np.float32),
        actions,
        chances,
        lengths=lived.sum(1),
        rewards=standardise(returns[1:]),
        gain=float(np.median(returns[1:]) - returns[0]),
        diverged=int(np.concatenate([run.diverged for run in runs])[1:].sum()),
        steps=int(sum(run.optimizer.clock.state.steps.sum() for run in runs)),
    )

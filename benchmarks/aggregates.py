"""Statistics of few runs on many tasks (Agarwal et al. 2021). Scores are `[runs, tasks]`, and higher is better."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from lhopt_env.benchmarks.measure import Estimate

RESAMPLES, BATCH = 2000, 200


@dataclass(frozen=True)
class Profile:
    """The share of all runs that score above each threshold, with a band of 95% where there are several runs."""

    thresholds: list[float]
    shares: list[Estimate]


def _bootstrapped(statistic: Callable[..., np.ndarray], *scores: np.ndarray) -> list[Estimate]:
    """`statistic` takes `[..., runs, tasks]` of each. Runs are resampled within each task, which stratifies them."""
    values, varied = np.ravel(statistic(*scores)).tolist(), [len(each) > 1 for each in scores]
    if not any(varied):
        return list(map(Estimate, values))

    def of_columns(*columns: np.ndarray, axis: int) -> np.ndarray:
        resampled = iter(np.split(np.arange(len(columns)), sum(varied)))
        pairs = zip(scores, varied, strict=True)
        return statistic(*(np.stack([columns[i] for i in next(resampled)], -1) if v else each for each, v in pairs))

    columns = [column for each in scores if len(each) > 1 for column in each.T]
    found = stats.bootstrap(columns, of_columns, n_resamples=RESAMPLES, batch=BATCH, method="percentile", rng=0)
    return list(map(Estimate, values, *(np.ravel(end).tolist() for end in found.confidence_interval)))


def mean(scores: np.ndarray) -> Estimate:
    return _bootstrapped(lambda x: x.mean((-2, -1)), scores)[0]


def interquartile_mean(scores: np.ndarray) -> Estimate:
    """The mean of the middle half of all runs on all tasks."""
    return _bootstrapped(lambda x: stats.trim_mean(x.reshape(*x.shape[:-2], -1), 0.25, axis=-1), scores)[0]


def profile(scores: np.ndarray, thresholds: Sequence[float]) -> Profile:
    shares = _bootstrapped(lambda x: np.array([(x > each).mean((-2, -1)) for each in thresholds]), scores)
    return Profile(list(thresholds), shares)


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> Estimate:
    """That a run of the first beats one of the second on a task drawn at random. A tie counts half."""

    def wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x, y = x[..., :, None, :], y[..., None, :, :]
        return ((x > y) + (x == y) / 2).mean((-3, -2, -1))

    return _bootstrapped(wins, scores, others)[0]

"""Rewards. Each is a function of one member's `Outcome`."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Outcome(NamedTuple):
    """A run after a window. Losses are on the validation set where the task has one, else on the window's batches."""

    first: float
    loss: float
    paid: float
    """The sum of this episode's rewards so far."""
    floor: float
    """The lowest return, which a diverged run gets."""
    progress: float
    done: bool
    diverged: bool
    neutral: float = 0.0
    best: float = 1.0
    """This and `neutral` are the `gain` at which a score is 1 and 0, where the task has references."""


def log_fall(outcome: Outcome) -> float:
    """log(first / loss), and no less than the floor.

    So that a loss may be zero or negative, log x stands for sign(x) log(1 + |x| / d), with d = 1e-9 |first|. It rises
    with x everywhere, and differs from a true log only where the loss has fallen a billionfold.
    """
    if outcome.diverged:
        return outcome.floor
    smallest = 1e-9 * (abs(outcome.first) or 1.0)
    first, last = (math.copysign(math.log1p(abs(x) / smallest), x) for x in (outcome.first, outcome.loss))
    return max(outcome.floor, first - last)


def log_loss(outcome: Outcome) -> float:
    """The fall in log loss over the window."""
    return log_fall(outcome) - outcome.paid


def terminal(outcome: Outcome) -> float:
    """The whole fall at the end, which saves evaluating the model on the way."""
    return log_fall(outcome) if outcome.done else 0.0


def gain(fall: float) -> float:
    """The part of a `log_fall` that is scored. Whoever ends above the first loss would keep the starting weights."""
    return max(fall, 0.0)


def score_so_far(outcome: Outcome) -> float:
    """0 where the neutral action ends and 1 where the best fixed setting does. The 0 is reached evenly over the run."""
    share = 1.0 if outcome.done else outcome.progress
    return (gain(log_fall(outcome)) - share * outcome.neutral) / (outcome.best - outcome.neutral)


def score(outcome: Outcome) -> float:
    """The rise in the score over the window, so that the return is the score."""
    return score_so_far(outcome) - outcome.paid


REWARDS: dict[str, Callable[[Outcome], float]] = {"log-loss": log_loss, "terminal": terminal, "score": score}

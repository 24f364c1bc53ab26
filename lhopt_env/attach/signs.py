"""Signs of overfitting and of a stall in a run's history, each as a sentence with what to try."""

import math
from collections.abc import Sequence

import numpy as np

from lhopt_env.attach.history import Entry

# A smaller share of the loss is no change, and nor are fewer standard errors.
LEAST_CHANGE, ERRORS = 0.01, 3
# The losses that each side of a comparison needs.
SPAN = 3
# With this many passes, over fewer examples than it has weights, a model can learn them by heart.
MANY_PASSES = 10


def _noise(losses: np.ndarray) -> float:
    """The deviation about a smooth curve, from the median of the second differences."""
    return float(np.median(np.abs(np.diff(losses, 2)))) / (0.6745 * math.sqrt(6))


def _is_above(high: np.ndarray, low: np.ndarray, noise: float) -> bool:
    error = noise * math.sqrt(1 / len(high) + 1 / len(low))
    return bool(high.mean() - low.mean() > max(LEAST_CHANGE * abs(low.mean()), ERRORS * error))


def _series(history: Sequence[Entry], key: str) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None]
    steps, values = np.array([pair for pair in pairs if math.isfinite(pair[1])]).reshape(-1, 2).T
    return steps, values


def stall(history: Sequence[Entry], ascending: bool) -> str | None:
    """Sets the last third of the steps against the first windows, and against the third before."""
    steps, losses = _series(history, "loss")
    thirds = np.ceil(3 * steps / steps.max(initial=1))
    first, middle, last = ((-1 if ascending else 1) * losses[part] for part in (slice(SPAN), thirds == 2, thirds == 3))
    if min(len(middle), len(last)) < SPAN - 1 or len(losses) < 4 * SPAN:
        return None
    noise, now = _noise(np.concatenate([middle, last])), losses[thirds == 3].mean()
    # The first windows are a few batches each, and so much noisier.
    if not _is_above(first, last, noise * math.sqrt(steps[-1] / len(steps) / steps[0])):
        return (
            f"Stall: the training loss began near {losses[:SPAN].mean():.3g}, and is now {now:.3g}. Check the data, "
            "the labels, and that the loss reaches the parameters."
        )
    if not _is_above(middle, last, noise):
        return (
            f"Stall: the training loss is near {now:.3g}, with no clear gain since step {steps[thirds < 2].max():.0f}. "
            "If that is as good as the data allows, a shorter run will do. If not, try a larger model or batch."
        )
    return None


def overfitting(history: Sequence[Entry]) -> str | None:
    steps, losses = _series(history, "validation")
    # An entry repeats the latest loss until there is another.
    steps, losses = (each[np.diff(losses, prepend=np.nan) != 0] for each in (steps, losses))
    if len(losses) < SPAN or (best := int(losses.argmin())) >= len(losses) - 2:
        return None
    lowest, latest = losses[max(best - 1, 0) : best + 2], losses[max(best + 2, len(losses) - SPAN) :]
    if not _is_above(latest, lowest, _noise(losses[best:])):
        return None
    found = f"the validation loss was lowest, {losses[best]:.3g}, near step {steps[best]:.0f}, and rose to "
    trained_at, trained = _series(history, "loss")
    found, trained = f"{found}{losses[-1]:.3g}", trained[trained_at >= steps[best]]
    if len(trained) and trained[-1] >= trained[0]:
        return f"Worse on both sets: {found}, and the training loss did not fall. Check whether the data changed."
    found += f", while the training loss fell from {trained[0]:.3g} to {trained[-1]:.3g}" if len(trained) else ""
    return f"Overfitting: {found}. Try more data, augmentation, dropout, a smaller model or a shorter run."


def repetition(readings: dict[str, np.ndarray]) -> str | None:
    """For a run without validation, from the readings of `Repeats`."""
    passes, weights = (math.expm1(readings[name].item()) for name in ("log-passes", "log-weights-per-example"))
    if passes < MANY_PASSES or weights < 1:
        return None
    return (
        f"It may overfit: it has seen each example about {passes:.0f} times, with {weights:.0f} weights for each. "
        "Pass validate= to find out, and to end on the best weights."
    )

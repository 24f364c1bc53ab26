"""Signs of trouble in a run's losses, each as a sentence with what to try."""

import math
from collections.abc import Sequence

import numpy as np

from lhopt_env.attach.history import Entry
from lhopt_env.attach.losses import Losses, noise

# A training loss that falls by less than the first share has stalled. A validation loss must rise by the second.
LEAST_FALL, LEAST_RISE = 0.01, 0.05
# Nor is a change of fewer standard errors a rise.
ERRORS = 3
# The losses that stand for the start or the end.
SPAN = 3
# A loss below this share of its first is solved, however it wobbles.
SOLVED = 0.01
# With this many passes, over fewer examples than it has weights, a model can learn them by heart.
MANY_PASSES = 10


def _training_losses(history: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
    steps, losses = np.array([(e["step"], e["loss"]) for e in history if e["loss"] is not None]).reshape(-1, 2).T
    return steps, losses


def setback(history: Sequence[Entry], ascending: bool) -> str | None:
    """A training loss that has lost half of what it had gained, or more."""
    steps, losses = _training_losses(history)
    if len(losses) < 3 * SPAN:
        return None
    costs = -losses if ascending else losses
    levels = np.convolve(costs, np.full(SPAN, 1 / SPAN), "valid")
    best, margin = int(levels.argmin()), 2 * ERRORS * noise(costs)
    if levels[0] - levels[best] <= margin or costs[-1] - levels[best] <= max((levels[0] - levels[best]) / 2, margin):
        return None
    held = np.flatnonzero(costs <= (levels[0] + levels[best]) / 2)[-1]
    return (
        f"Setback: the training loss was {losses[held]:.3g} at step {steps[held]:.0f}, and is now {losses[-1]:.3g}. "
        "Check whether the data or the loss changed there, and go back to a checkpoint from before."
    )


def stall(history: Sequence[Entry], ascending: bool) -> str | None:
    """Sets the last third of the steps against the first windows, and against the third before."""
    steps, losses = _training_losses(history)
    thirds = np.ceil(3 * steps / steps.max(initial=1))
    first, middle, last = ((-1 if ascending else 1) * losses[part] for part in (slice(SPAN), thirds == 2, thirds == 3))
    if min(len(middle), len(last)) < SPAN - 1 or len(losses) < 4 * SPAN or 0 <= last.mean() < SOLVED * first.mean():
        return None
    scatter, now = noise(np.concatenate([middle, last])), losses[thirds == 3].mean()
    # The first windows are a few batches each, and so much noisier.
    error = scatter * math.sqrt(steps[-1] / len(steps) / steps[0] / SPAN)
    if first.mean() - last.mean() <= max(LEAST_FALL * abs(now), ERRORS * error):
        return (
            f"Stall: the training loss began near {losses[:SPAN].mean():.3g}, and is still near {now:.3g}. Check the "
            "data, the labels, and that the loss reaches the parameters."
        )
    # Noise may hide a stall, but a large fall that it makes uncertain is none.
    error = scatter * math.sqrt(1 / len(middle) + 1 / len(last))
    if middle.mean() - last.mean() <= np.clip(ERRORS * error, LEAST_FALL * abs(now), LEAST_RISE * abs(now)):
        return (
            f"Stall: the training loss is near {now:.3g}, with no clear gain since step {steps[thirds < 2].max():.0f}. "
            "That may be as good as the data allows, or a plateau that passes. If it lasts, try a larger model."
        )
    return None


def overfitting(validation: Losses, history: Sequence[Entry]) -> str | None:
    best, later = validation.best, np.array(validation.abandoned or validation.since_best)
    if validation.latest == math.inf:
        return "The latest validation loss is not finite. Check the validation data, and the model in evaluation mode."
    # The best of many noisy losses is itself too low, hence the wide margin.
    margin = max(LEAST_RISE * abs(best), 2 * ERRORS * noise(later := later[np.isfinite(later)]))
    if not len(later) or min(later[-2:]) - best <= margin:
        return None
    found = f"the validation loss was lowest, {best:.3g}, at step {validation.best_step}, and rose to {later[-1]:.3g}"
    back = " The model went back to the weights of that step." if validation.abandoned else ""
    steps, losses = _training_losses(history)
    if len(since := losses[steps >= validation.best_step]) > 1:
        found += f", while the training loss went from {since[0]:.3g} to {since[-1]:.3g}"
        if since[-1] - since[0] > (later[-1] - best) / 2:
            return f"Worse on both sets: {found}.{back} Check whether the data changed."
    return f"Overfitting: {found}.{back} Try more data, augmentation, dropout, a smaller model or a shorter run."


def repetition(readings: dict[str, np.ndarray]) -> str | None:
    """For a run without validation, from the readings of `Repeats`."""
    passes, weights = (math.expm1(readings[name].item()) for name in ("log-passes", "log-weights-per-example"))
    if passes < MANY_PASSES or weights < 1:
        return None
    return (
        f"It may overfit: it has seen each example about {passes:.0f} times, with {weights:.0f} weights for each. "
        "Pass validate= to find out, and to end on the best weights."
    )

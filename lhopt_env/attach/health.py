"""Notices a run that is going badly, and says what to try."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from lhopt_env.policy.actions import PREFIXES
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.network import Policy

# A sign must last this many decisions. Fewer would catch a start that the agent is still mending.
PATIENCE = 6
# In standard deviations of what the policy saw in training.
FAR = 6.0
# The readings that are held to that: of the sizes of the weights and of their updates.
SIZES = ("log-update-size/hidden", "log-weight-growth/hidden", "log-rate-over-weights", "log-rate-over-shape")
# By this share of the budget, a loss should have fallen.
HALFWAY = 0.5


def trouble(history: Sequence[dict[str, Any]], policy: Agent | None, ascending: bool) -> str | None:
    """What is wrong with the run, going by its latest decisions."""
    recent = history[-PATIENCE:]
    if policy is None or len(history) < 2 * PATIENCE:
        return None
    rates, rate = [entry["hyperparameters"].get("lr", 1) for entry in recent], PREFIXES["lr"]
    if max(rates) < 1.01 * rate.low or min(rates) > 0.99 * rate.high:
        return (
            f"its learning rate is stuck at the bound of {rates[-1]:.0e}. Check that the weights start at a usual "
            "size and that gradients reach them, or pass policy=None and a rate of your own"
        )
    if all(_is_lifeless(entry["observation"]) for entry in history):
        return "every gradient so far was zero. Check that the loss depends on the parameters"
    losses = [entry["loss"] for entry in history if entry["loss"] is not None]
    # The first windows are a few batches each, so one of them alone says little.
    if recent[0]["progress"] >= HALFWAY and len(losses) >= 2 * PATIENCE and not ascending:
        first, now = np.mean(losses[: PATIENCE // 2]), min(losses[-PATIENCE:])
        if now >= first > 0:
            return (
                f"the loss has not fallen: it began near {first:.3g}, and is now {now:.3g}. Unless the objective "
                "moves, as a GAN's does, check the data and the labels, or try rule='adamw'"
            )
    if isinstance(policy, Policy) and (far := _far_reading(recent, policy)):
        return (
            f"{far[0]} reads {far[1]:.3g}, far outside what its policy was trained on. Check "
            "the scale of the inputs and of the starting weights, or pass validate= so that it can go back"
        )
    return None


def _is_lifeless(observation: dict[str, float]) -> bool:
    signs = (value for name, value in observation.items() if "log-update-size/" in name or name.endswith("/present"))
    return next(signs, None) == 0 and not any(signs)


def _far_reading(recent: Sequence[dict[str, Any]], policy: Policy) -> tuple[str, float] | None:
    """One of `SIZES` and its latest value. A reading of each tensor counts by its mean."""
    layout, weights = policy.layout, policy.weights
    names = layout.observers + layout.tensor_observers
    far = np.array([name in SIZES for name in names])
    for entry in recent:
        # A run that was resumed under this policy may have shown another one other things.
        if list(islice(entry["observation"], len(layout.observers))) != layout.observers:
            return None
        seen = layout.split(np.array([*entry["observation"].values()]))[0]
        far &= np.abs(seen - weights["centre"]) > FAR * weights["spread"]
        if not far.any():
            return None
    return names[far.argmax()], seen[far.argmax()].item()

"""Notices a run that is going badly, and says what to try."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lhopt_env.policy.actions import PREFIXES
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.network import Policy

# A sign must last this many decisions. Fewer would catch a start that the agent is still mending.
PATIENCE = 6
# In standard deviations of what the policy saw in training.
FAR = 8.0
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
    if all("log-update-size/hidden" in seen and not any(_scoped(seen)) for seen in (e["observation"] for e in history)):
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
    if isinstance(policy, Policy) and (name := _far_reading(recent, policy)):
        return (
            f"{name} reads {recent[-1]['observation'][name]:.3g}, far outside what its policy was trained on. Check "
            "the scale of the inputs and of the starting weights, or pass validate= so that it can go back"
        )
    return None


def _scoped(observation: dict[str, float]) -> list[float]:
    return [value for name, value in observation.items() if name.startswith("log-update-size/")]


def _far_reading(recent: Sequence[dict[str, Any]], policy: Policy) -> str | None:
    """Of the sizes of the hidden matrices and of their updates."""
    usual = zip(policy.observation_names, policy.weights["centre"], policy.weights["spread"], strict=False)
    for name, centre, spread in usual:
        if name in ("log-update-size/hidden", "log-weight-growth/hidden"):
            distances = (abs(entry["observation"].get(name, math.nan) - centre) for entry in recent)
            if all(distance > FAR * spread for distance in distances):
                return name
    return None

"""A small controller for a new policy to imitate, so that PPO's episodes go into refining it.

Its constants come from `python -m lhopt_env.agents.search`, adjusted on the benchmarks' development tasks.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from lhopt_env.policy.layout import Layout

# For each constant: its value, and the distance at which the search tries others.
CONSTANTS: dict[str, tuple[float, float]] = {
    # The log of the update size is steered to that of `update_size`, plus these times what they name.
    "size": (0.0, 0.2),
    "size/growth": (-0.25, 0.12),
    "size/length": (-0.28, 0.1),
    "size/short": (0.3, 0.1),
    "size/shallow": (0.35, 0.15),
    "size/too-small": (0.9, 0.2),
    "size/progress": (0.2, 0.3),
    "size/update-cosine": (0.3, 0.08),
    "size/overshoot": (-0.2, 0.1),
    "size/weight-cosine": (0.1, 0.08),
    "size/oscillation": (-0.45, 0.3),
    "size/repeated": (-0.25, 0.3),
    "size/memorising": (-0.1, 0.2),
    "size/drop": (-0.08, 0.1),
    # The logs of the roles' multipliers.
    "embedding": (0.25, 0.35),
    "embedding/size": (-0.45, 0.2),
    "head": (0.75, 0.3),
    "head/size": (-0.05, 0.12),
    "vector": (-0.8, 0.4),
    "vector/size": (-0.08, 0.12),
    "role/update-cosine": (0.08, 0.1),
    # The log of the multiplier of 1 - beta.
    "momentum": (0.4, 0.22),
    "momentum/length": (-0.2, 0.12),
    "momentum/progress": (0.1, 0.3),
    "momentum/oscillation": (-1.7, 0.5),
    # The log of the weight decay's multiplier.
    "decay": (0.0, 0.45),
    "decay/growth": (-0.65, 0.25),
    "decay/too-large": (0.5, 0.4),
    "decay/length": (-0.1, 0.25),
    "decay/repeated": (1.8, 0.5),
    "decay/outgrown": (0.8, 0.3),
    "decay/whole-batch": (1.85, 0.6),
    "decay/memorising": (0.4, 0.35),
    "decay/weight-cosine": (-0.1, 0.2),
}
# The share of an error that one decision corrects. More settles sooner, and leaves less room to explore.
RATE_GAIN, DECAY_GAIN, OTHER_GAIN = 0.6, 0.5, 0.3
# Past the last of these lengths, nothing is known of how the best values go on.
SHORT_STEPS, USUAL_STEPS, LONGEST_STEPS = 150, 500, 10_000
# Cosines count by their log beyond these sizes, since in a large model a small one says as much.
SMALL_UPDATE_COSINE, SMALL_WEIGHT_COSINE = 0.03, 0.05
# How much so many passes over the data count, in a model of at least so many weights an example (as log1p).
PASSES, REPETITION, ROOMY = (4, 50, 200), (0, 1, 1.3), 1.0
# A model with fewer matrices is closer to linear, and bears larger steps.
DEEP = 5
# Weights that have grown by more, as a log, began too small for their growth to say how far the run is.
MOST_GROWTH = 2.0
# Exploring moves spread by this share of an action's largest, or of an ordinary move if that is less.
# More noise gives PPO more to learn from, and teaches it rates that are too low for a run without noise.
SPREAD, ORDINARY_MOVE = 0.45, 0.6


def teach(
    observations: np.ndarray,
    names: Sequence[str],
    actions: Sequence[str],
    update_size: float,
    constants: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """`[decisions, actions]` log-factors that hold lr |u| / |w| near `update_size`.

    The size rises while gradients still point along the last update, and falls while they point back. Memorising shows
    as a gradient that drops while larger weights would still lower the loss, and is answered with weight decay. A
    tracker that is missing counts as neutral. Each of the `constants` may be `[decisions]`.
    """
    scopes = [name.partition("/")[2] for name in names if name.startswith("log-update-size/")]
    if not scopes or "lr" not in actions:
        raise ValueError("The setting 'imitate' needs the tracker 'log-update-size' and the action 'lr'.")
    c: dict[str, Any] = {name: value for name, (value, _) in CONSTANTS.items()} | dict(constants or {})

    def read(name: str, otherwise: float = 0.0) -> np.ndarray:
        return observations[:, names.index(name)] if name in names else np.full(len(observations), otherwise)

    def leading(tracker: str) -> np.ndarray:
        """In the first scope that the model has. An empty one reads zero."""
        first = np.array([read(f"log-update-size/{scope}") != 0 for scope in scopes]).argmax(0)
        return np.choose(first, [read(f"{tracker}/{scope}") for scope in scopes])

    def wanted(what: str, terms: Mapping[str, np.ndarray]) -> np.ndarray:
        return c[what] + sum(c[f"{what}/{name}"] * term for name, term in terms.items() if f"{what}/{name}" in c)

    size, progress, log_steps = leading("log-update-size"), read("progress"), read("log-steps", math.log(USUAL_STEPS))
    along, inward = (
        np.arcsinh(leading(f"cosine-gradient-{what}") / small)
        for what, small in (("update", SMALL_UPDATE_COSINE), ("weights", -SMALL_WEIGHT_COSINE))
    )
    passes, cost = read("log-planned-passes"), read("log-update-cost")
    whole = np.clip(2 * (passes - log_steps) + 2, 0, 1) * (passes > 0)
    drop, growth = np.minimum(read("gradient-drop"), 3), leading("log-weight-growth")
    capacity = np.minimum(read("log-weights-per-example", ROOMY) / ROOMY, 1)
    terms = {
        "growth": np.clip(growth, 0, MOST_GROWTH),
        # Weights that began too small have grown, and the gradient still asks for more of the same.
        "too-small": np.clip(growth - 0.5, 0, 2) * np.clip(along - 1, 0, 1) * inward.clip(0, 1) * (1 - whole),
        "too-large": np.maximum(-inward, 0),
        "length": np.minimum(log_steps - cost, math.log(LONGEST_STEPS)) - math.log(USUAL_STEPS),
        "shallow": np.maximum(math.log(DEEP) - read("log-matrices", math.log(DEEP)), 0),
        "progress": progress - 0.3,
        "short": np.maximum(math.log(SHORT_STEPS) - log_steps, 0),
        # At first the cosines are positive at any rate. Later they answer to the cool-down, which they must not undo.
        "update-cosine": along * np.minimum(10 * progress, 1 - progress),
        "overshoot": np.maximum(-along, 0) * (1 - progress),
        "weight-cosine": inward,
        "oscillation": np.maximum(-leading("cosine-consecutive-gradients") - 0.2, 0),
        "repeated": np.interp(passes, np.log(PASSES), REPETITION) * (1 - whole) * capacity,
        "whole-batch": whole * inward.clip(0, 1),
        "memorising": drop
        * np.maximum(inward.clip(0, 1), np.interp(passes, np.log(PASSES), REPETITION).clip(0, 1) * (1 - whole)),
        "drop": drop,
    }
    # On repeated data weights grow by memorising, so there the decay must rise with them.
    terms["outgrown"] = terms["repeated"] * np.maximum(terms["growth"] - 0.5, 0)
    targets = {"momentum": wanted("momentum", terms), "weight-decay": wanted("decay", terms)}
    for role in ("embedding", "head", "vector"):
        own = read(f"log-update-size/{role}")
        gap = np.clip(own - read(f"hyperparameters/lr-{role}") - size, -3, 3)
        lead = np.arcsinh(read(f"cosine-gradient-update/{role}") / SMALL_UPDATE_COSINE) - along
        targets[f"lr-{role}"] = (own != 0) * (c[role] + c[f"{role}/size"] * gap + c["role/update-cosine"] * lead)
    moves = {action: OTHER_GAIN * (targets.get(action, 0) - read(f"hyperparameters/{action}")) for action in actions}
    moves["lr"] = RATE_GAIN * (math.log(update_size) + wanted("size", terms) - size) * (size != 0)
    moves["weight-decay"] = DECAY_GAIN * (targets["weight-decay"] - read("hyperparameters/weight-decay"))
    batches = cost * (0.6 + 0.5 * progress) - read("hyperparameters/gradient-accumulation")
    moves["gradient-accumulation"] = np.where(cost, 0.5 * batches, -0.5)
    return np.stack([moves[action] for action in actions], axis=1)


def bell(centres: np.ndarray, factors: Sequence[np.ndarray], spread: float, most: float = np.inf) -> list[np.ndarray]:
    """For each action, `[decisions, moves]` probabilities that are bell-shaped around `[decisions, actions]`."""
    logits = (
        -(((f - c[:, None]) / (spread * min(f[-1], most))) ** 2) / 2 for c, f in zip(centres.T, factors, strict=True)
    )
    return [softmax(part, axis=1).astype(np.float32) for part in logits]


class Teacher:
    """The controller as a policy that explores."""

    def __init__(self, layout: Layout, update_size: float, constants: Mapping[str, float]) -> None:
        self._layout, self._update_size, self._constants = layout, update_size, constants

    def probabilities(self, observations: np.ndarray) -> list[np.ndarray]:
        layout, rows = self._layout, self._layout.tensors
        names, actions = layout.observation_names(rows), layout.action_names(rows)
        moves = teach(observations, names, actions, self._update_size, self._constants)
        return bell(moves, layout.log_factors(rows), SPREAD, ORDINARY_MOVE)

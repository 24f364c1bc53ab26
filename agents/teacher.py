"""A simple controller for a new policy to imitate, so that PPO's episodes go into refining it."""

import math
from collections.abc import Sequence

import numpy as np

# The share of an error that one decision corrects. More settles sooner, and leaves less room to explore.
RATE_GAIN = 0.5
OTHER_GAIN = 0.15


def teach(observations: np.ndarray, names: Sequence[str], actions: Sequence[str], update_size: float) -> np.ndarray:
    """`[decisions, actions]` log-factors that hold lr |u| / |w| at `update_size`, and all else at its start."""
    sizes = [index for index, name in enumerate(names) if name.startswith("log-update-size/")]
    if not sizes or "lr" not in actions:
        raise ValueError("The setting 'imitate' needs the tracker 'log-update-size' and the action 'lr'.")
    # The first scope that the model has; an empty one reads zero.
    present = observations[:, sizes]
    size = present[np.arange(len(present)), (present != 0).argmax(1)]
    moves = np.zeros((len(observations), len(actions)))
    for index, action in enumerate(actions):
        if action == "lr":
            moves[:, index] = RATE_GAIN * (math.log(update_size) - size)
        elif action == "gradient-accumulation":
            moves[:, index] = -0.5
        elif f"hyperparameters/{action}" in names:
            moves[:, index] = -OTHER_GAIN * observations[:, names.index(f"hyperparameters/{action}")]
    return moves

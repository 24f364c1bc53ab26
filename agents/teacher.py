"""A simple controller for a new policy to imitate, so that PPO's episodes go into refining it."""

import math
from collections.abc import Sequence

import numpy as np

# The share of an error that one decision corrects. More settles sooner, and leaves less room to explore.
RATE_GAIN = 0.7
DECAY_GAIN = 0.5
OTHER_GAIN = 0.2
HEAD_RATE = 1.7
# The update size falls with these powers of the weights' growth, and of the run's length over `USUAL_STEPS`.
GROWTH_POWER, LENGTH_POWER, USUAL_STEPS = 0.6, 0.25, 500
# Between these numbers of passes over the data, the decay rises to `MOST_DECAY` times its start.
FEW_PASSES, MANY_PASSES, MOST_DECAY = 4, 40, 7
# On repeated data a gradient that drops is being memorised away, and the decay rises with this power of the drop.
DROP_POWER = 0.15


def teach(observations: np.ndarray, names: Sequence[str], actions: Sequence[str], update_size: float) -> np.ndarray:
    """`[decisions, actions]` log-factors that hold lr |u| / |w| near `update_size`.

    It accumulates as much as an update costs, and raises the decay when data repeats. A tracker that is missing counts
    as neutral.
    """
    scopes = [name.partition("/")[2] for name in names if name.startswith("log-update-size/")]
    if not scopes or "lr" not in actions:
        raise ValueError("The setting 'imitate' needs the tracker 'log-update-size' and the action 'lr'.")

    def read(name: str, otherwise: float = 0.0) -> np.ndarray:
        return observations[:, names.index(name)] if name in names else np.full(len(observations), otherwise)

    sizes, growths = (np.array([read(f"log-{what}/{s}") for s in scopes]) for what in ("update-size", "weight-growth"))
    # The first scope that the model has; an empty one reads zero.
    size = np.take_along_axis(sizes + GROWTH_POWER * growths, (sizes != 0).argmax(0)[None], 0)[0]
    length = read("log-steps", math.log(USUAL_STEPS)) - math.log(USUAL_STEPS)
    repeated = np.interp(read("log-planned-passes"), np.log([FEW_PASSES, MANY_PASSES]), [0, 1])
    cost = read("log-update-cost")
    moves = {action: -OTHER_GAIN * read(f"hyperparameters/{action}") for action in actions}
    moves["lr-head"] = OTHER_GAIN * (math.log(HEAD_RATE) - read("hyperparameters/lr-head"))
    moves["lr"] = RATE_GAIN * (math.log(update_size) - LENGTH_POWER * length - size)
    decay = repeated * (math.log(MOST_DECAY) + DROP_POWER * read("gradient-drop"))
    moves["weight-decay"] = DECAY_GAIN * (decay - read("hyperparameters/weight-decay"))
    moves["gradient-accumulation"] = np.where(cost, 0.4 * (cost - read("hyperparameters/gradient-accumulation")), -0.5)
    return np.stack([moves[action] for action in actions], axis=1)

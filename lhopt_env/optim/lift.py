"""How far a pretrained model's rate rises above its ceiling, when the job is far from what the model knows."""

import numpy as np

# The lift rises while the cosine of gradient and last update is above such a band, and falls while it is below. A lower
# band adapts further, and forgets more.
NEW_DATA_BAND = (-0.03, 0.018)
# On repeated data, memorising keeps the cosine up too.
REPEATED_DATA_BAND = (0.02, 0.06)
GAIN = 12
# Log-factors. The cosine answers only once the momentum has, so a faster lift overshoots.
MOST_PER_STEP, MOST_PER_DECISION = 0.2, 0.55
MOST_LIFT = 32


def lift_moves(cosine: np.ndarray, repeated: np.ndarray, schedule: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`[members]` log-factors, after a window of `steps` that ended with the base schedule at `schedule`.

    A positive cosine says that a longer step would have done better on the next batch. That sign is the hypergradient
    of Baydin et al. 2018. It looks one step ahead only, and so errs towards a low rate (Wu et al. 2018).
    """
    low, high = np.where(repeated[:, None], REPEATED_DATA_BAND, NEW_DATA_BAND).T
    most = np.minimum(MOST_PER_STEP * steps, MOST_PER_DECISION)
    # The evidence is about the scheduled rate, so it must not undo the warm-up or the decay.
    rise = np.minimum(GAIN * (cosine - high), most) + np.log(schedule)
    return np.maximum(rise, 0) + np.clip(GAIN * (cosine - low), -most, 0)

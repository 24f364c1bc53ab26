"""Keeps a pretrained model's rate under a ceiling, and raises it when the job proves far from what the model knows."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from lhopt_env.observers.state import State, entry
from lhopt_env.observers.statistics import cosine_gradient_update, ratio
from lhopt_env.observers.sums import by_scope
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.heuristics.base import Adjustment, Evidence, Heuristic, Start
from lhopt_env.optim.heuristics.repeats import Repeats
from lhopt_env.optim.params import Param, membership, telling_sizes, typical
from lhopt_env.optim.rules import LARGE_MODEL
from lhopt_env.optim.rules.sides import LARGEST_BLOCK
from lhopt_env.optim.settings import OptimSettings

# A model counts as pretrained above this structure. Random matrices have 1, and the pretrained MiniLM 1.9.
TRAINED_STRUCTURE = 1.2
# Its rate stays under this times RMS(w) / sqrt(width). More learns faster, and forgets more.
CEILING = 0.08
# Past this budget the ceiling falls with the fourth root: a longer run has more steps in which to forget.
SHORT_RUN = 100
# A matrix may be newly initialised if it has less structure than this, or is within so many of chance's deviations.
RANDOM_STRUCTURE, RANDOM_DEVIATIONS = 1.03, 3
# A low-rank adapter is at least this many times as long as it is wide.
ADAPTER_SHAPE = 8
# The multiples of the ceiling at which a role starts: where it is trained, and where it is new. A rare word's row
# takes full steps on few examples. A new head has nothing to forget, but can still drown what lies below it.
STARTS = {"hidden": (1, 8), "embedding": (0.25, 1), "head": (0.25, 32), "vector": (1, 1)}
# In units of its own RMS, a new matrix starts no higher than this, which is as high as a run from scratch goes.
NEW_RATE = 0.25
# A multiplier on the rate rises while the cosine of gradient and last update is above this band, and falls below it.
# On repeated data, memorising keeps the cosine up too.
BAND, BAND_IF_REPEATED, GAIN = (-0.03, 0.018), (0.02, 0.06), 12
# Its largest log-factors. The cosine answers only once the momentum has, so a faster multiplier overshoots.
MOST_PER_STEP, MOST_PER_DECISION, LARGEST_MULTIPLIER = 0.2, 0.55, 32


def structure(matrices: torch.Tensor) -> np.ndarray:
    """`[members, rows, columns]` to `[members]`: |W W'|^2 / |W|^4, over its expectation for independent entries.

    Training concentrates a matrix on a few directions, which raises this. It has no unit.
    """
    # A corner is enough, and bounds the cost.
    corner = matrices[:, :1024, :1024].float()
    corner = corner - corner.mean((1, 2), keepdim=True)
    corner = corner / corner.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    _, rows, columns = corner.shape
    gram = corner @ corner.mT if rows < columns else corner.mT @ corner
    return gram.square().sum((1, 2)).cpu().double().numpy() * rows * columns / (rows + columns + 1)


def multiplier_moves(cosine: np.ndarray, repeated: np.ndarray, schedule: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`[members]` log-factors, after a window of `steps` that ended with the base schedule at `schedule`.

    A positive cosine says that a longer step would have done better on the next batch. That sign is the hypergradient
    of Baydin et al. 2018. It looks one step ahead only, and so errs towards a low rate (Wu et al. 2018).
    """
    low, high = np.where(repeated[:, None], BAND_IF_REPEATED, BAND).T
    most = np.minimum(MOST_PER_STEP * steps, MOST_PER_DECISION)
    # The evidence is about the scheduled rate, so it must not undo the warm-up or the cool-down.
    rise = np.minimum(GAIN * (cosine - high), most) + np.log(schedule)
    return np.maximum(rise, 0) + np.clip(GAIN * (cosine - low), -most, 0)


class PretrainedState(State):
    structure: np.ndarray = entry()
    """That of the typical hidden matrix at the start."""
    ceilings: np.ndarray = entry("params")
    """Zero for none."""
    trained: np.ndarray = entry("params")
    log_multiplier: np.ndarray = entry("params")


class Pretrained(Heuristic):
    """Without `protect_pretrained` it only reports how trained the starting weights look."""

    name = "pretrained"
    state: PretrainedState

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings, repeats: Repeats | None) -> None:
        self._params, self._members, self._repeats = params, members, repeats
        self._protect = settings.protect_pretrained
        self._hidden, self._matrices = membership(params, "hidden"), ~membership(params, "vector")
        self.state = PretrainedState(members, params=len(params))

    def _structures(self) -> np.ndarray:
        structures = np.zeros((self._members, len(self._params)))
        for index, param in enumerate(self._params):
            # In a smaller matrix chance alone can look like training.
            if param.role != "vector" and min(param.matrix) >= 2 and math.prod(param.matrix) >= 256 and param.is_float:
                structures[:, index] = structure(param.whole().reshape(self._members, -1, *param.matrix)[:, 0])
        return np.nan_to_num(structures)

    def _newly_initialised(self, structures: np.ndarray) -> np.ndarray:
        """Trained attention can look random too, so a hidden matrix must also be where new ones go."""
        shapes = np.array([param.matrix for param in self._params])
        by_chance = 1 + RANDOM_DEVIATIONS * 2 / np.maximum(shapes.sum(1), 1)
        random = (structures < np.maximum(RANDOM_STRUCTURE, by_chance)) & self._matrices
        trained_later = np.cumsum((~random & self._hidden)[:, ::-1], axis=1)[:, ::-1] > 0
        thin = shapes.max(1) >= ADAPTER_SHAPE * shapes.min(1)
        return random & (~self._hidden | thin | ~trained_later)

    def start(self, start: Start) -> None:
        state, params = self.state, self._params
        self.structures = structures = self._structures()
        """`[members, params]`, at the latest start. Zero where it says nothing."""
        usual = typical(structures, self._hidden * [param.size for param in params], 1.0)
        np.copyto(state.structure, usual, where=start.where.all(1))
        self.found = usual > TRAINED_STRUCTURE
        """`[members]`: who looked pretrained at the latest start."""
        if not self._protect:
            return
        width = typical(np.array([[min(param.matrix) for param in params]]), telling_sizes(params, start.rms), 1.0)
        ceiling = self.found * CEILING * start.unit / np.sqrt(width)
        ceiling *= np.minimum(1, SHORT_RUN / start.budget) ** 0.25
        new, protected = self._newly_initialised(structures), self.found[:, None]
        # A head of one row shows no structure, so it may have been trained.
        roles = ("hidden" if param.role == "head" and min(param.matrix) < 2 else param.role for param in params)
        if_trained, if_new = np.array([STARTS[role] for role in roles]).T
        most = np.where(start.rms > 0, np.maximum(ratio(NEW_RATE * start.rms, ceiling[:, None]), 1), np.inf)
        multiple = np.where(protected, np.where(new, np.minimum(if_new, most), if_trained), 1)
        start.lr = np.minimum(start.lr, np.where(self.found, ceiling, np.inf))
        start.factors = np.where(protected & ~start.given, multiple, start.factors)
        # New matrices too: a head that an agent drives faster hides from the multiplier that the body is too slow.
        np.copyto(state.ceilings, ceiling[:, None] * multiple, where=start.where)
        np.copyto(state.trained, protected & ~new, where=start.where)
        takes_adam = self._is_costly_to_whiten()
        for index in np.flatnonzero(start.where.all(0)).tolist():
            params[index].whitened = False if takes_adam else None

    def _is_costly_to_whiten(self) -> bool:
        """Beside fine-tuning's small batches, whitening wide matrices takes far more time than it saves in steps.

        The ranks of a sharded model divide that work. The head goes with the body, since a mix of rules did badly.
        """
        params, trained = self._params, (self.state.trained > 0).min(0)
        wide = [param.trainable and min(param.matrix) > LARGEST_BLOCK and not param.shard for param in params]
        return sum(param.size for param in params) >= LARGE_MODEL and bool((trained & wide).any())

    def adjust(self, adjustment: Adjustment) -> None:
        state, log = self.state, adjustment.log_weight_decay
        adjustment.highest_rate = np.minimum(adjustment.highest_rate, np.where(state.ceilings, state.ceilings, np.inf))
        adjustment.log_multiplier += state.log_multiplier
        # Weight decay would wear away what a trained matrix knows, and the multiplier is not for shrinking faster.
        adjustment.log_weight_decay = np.where(state.trained, np.minimum(log, 0), log) - state.log_multiplier

    def decide(self, evidence: Evidence) -> None:
        state, clock, trained = self.state, evidence.clock, self.state.trained > 0
        if not (rows := evidence.rows & state.ceilings.any(1)).any():
            return
        sums = by_scope(evidence.sums, np.stack([self._hidden, np.ones_like(self._hidden)], axis=1).astype(float))
        cosine = np.where(sums.size[:, 0] > 0, *cosine_gradient_update(sums).T)
        repeated = np.zeros_like(rows) if self._repeats is None else self._repeats.state.rate > 0
        moves = multiplier_moves(cosine, repeated, clock.schedule(), clock.state.window_steps) * rows
        learning = evidence.sums[..., 0] > 0
        # New matrices start high, so they rise only where no trained one learns.
        rising = trained | ~(trained & learning & self._matrices).any(1, keepdims=True)
        moves = np.where(rising, moves[:, None], np.minimum(moves[:, None], 0))
        state.log_multiplier = np.clip(state.log_multiplier + moves * learning, 0, math.log(LARGEST_MULTIPLIER))

    def readings(self, clock: Clock) -> dict[str, np.ndarray]:
        return {"log-structure": np.log(self.state.structure)}

"""Keeps a pretrained model's rate under a ceiling, and boosts it when the job proves far from what the model knows."""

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
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.constants import HeuristicSettings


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


def boost_moves(
    cosine: np.ndarray, repeated: np.ndarray, schedule: np.ndarray, steps: np.ndarray, constants: HeuristicSettings
) -> np.ndarray:
    """`[members]` log-factors, after a window of `steps` that ended with the base schedule at `schedule`.

    A positive cosine says that a longer step would have done better on the next batch. That sign is the hypergradient
    of Baydin et al. 2018. It looks one step ahead only, and so errs towards a low rate (Wu et al. 2018).
    """
    low, high = np.where(repeated[:, None], constants.boost_band_repeated, constants.boost_band).T
    most = np.minimum(constants.boost_per_step * steps, constants.boost_per_decision)
    # The evidence is about the scheduled rate, so it must not undo the warm-up or the cool-down.
    rise = np.minimum(constants.boost_gain * (cosine - high), most) + np.log(schedule)
    return np.maximum(rise, 0) + np.clip(constants.boost_gain * (cosine - low), -most, 0)


class PretrainedState(State):
    structure: np.ndarray = entry()
    """That of the typical hidden matrix at the start."""
    ceilings: np.ndarray = entry("params")
    """Zero for none."""
    trained: np.ndarray = entry("params")
    log_boost: np.ndarray = entry("params")


class Pretrained(Heuristic):
    """Without `protect_pretrained` it only reports how trained the starting weights look."""

    name = "pretrained"
    state: PretrainedState

    def __init__(self, params: Sequence[Param], members: int, settings: OptimSettings, repeats: Repeats | None) -> None:
        self._params, self._members, self._repeats = params, members, repeats
        self._constants, self._protect = settings.heuristics, settings.protect_pretrained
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
        constants, shapes = self._constants, np.array([param.matrix for param in self._params])
        by_chance = 1 + constants.random_deviations * 2 / np.maximum(shapes.sum(1), 1)
        random = (structures < np.maximum(constants.random_structure, by_chance)) & self._matrices
        trained_later = np.cumsum((~random & self._hidden)[:, ::-1], axis=1)[:, ::-1] > 0
        thin = shapes.max(1) >= constants.adapter_shape * shapes.min(1)
        return random & (~self._hidden | thin | ~trained_later)

    def start(self, start: Start) -> None:
        constants, state, params = self._constants, self.state, self._params
        self.structures = structures = self._structures()
        """`[members, params]`, at the latest start. Zero where it says nothing."""
        usual = typical(structures, self._hidden * [param.size for param in params], 1.0)
        np.copyto(state.structure, usual, where=start.where.all(1))
        self.found = usual > constants.trained_structure
        """`[members]`: who looked pretrained at the latest start."""
        if not self._protect:
            return
        width = typical(np.array([[min(param.matrix) for param in params]]), telling_sizes(params, start.rms), 1.0)
        ceiling = self.found * constants.ceiling * start.unit / np.sqrt(width)
        ceiling *= np.minimum(1, constants.short_run / start.budget) ** 0.25
        new, protected = self._newly_initialised(structures), self.found[:, None]
        # A head of one row shows no structure, so it may have been trained.
        roles = ("hidden" if param.role == "head" and min(param.matrix) < 2 else param.role for param in params)
        if_trained, if_new = np.array([getattr(constants, f"{role}_starts") for role in roles]).T
        most = np.where(start.rms > 0, np.maximum(ratio(constants.new_rate * start.rms, ceiling[:, None]), 1), np.inf)
        multiple = np.where(protected, np.where(new, np.minimum(if_new, most), if_trained), 1)
        start.lr = np.minimum(start.lr, np.where(self.found, ceiling, np.inf))
        start.factors = np.where(protected & ~start.given, multiple, start.factors)
        # New matrices too: a head that an agent drives faster hides from the boost that the body is too slow.
        np.copyto(state.ceilings, ceiling[:, None] * multiple, where=start.where)
        np.copyto(state.trained, protected & ~new, where=start.where)

    def adjust(self, adjustment: Adjustment) -> None:
        state, log = self.state, adjustment.log_weight_decay
        adjustment.highest_rate = np.minimum(adjustment.highest_rate, np.where(state.ceilings, state.ceilings, np.inf))
        adjustment.log_boost += state.log_boost
        # Weight decay would wear away what a trained matrix knows, and a boost is not for shrinking faster.
        adjustment.log_weight_decay = np.where(state.trained, np.minimum(log, 0), log) - state.log_boost

    def decide(self, evidence: Evidence) -> None:
        state, clock, trained = self.state, evidence.clock, self.state.trained > 0
        if not (rows := evidence.rows & state.ceilings.any(1)).any():
            return
        sums = by_scope(evidence.sums, np.stack([self._hidden, np.ones_like(self._hidden)], axis=1).astype(float))
        cosine = np.where(sums.size[:, 0] > 0, *cosine_gradient_update(sums).T)
        repeated = np.zeros_like(rows) if self._repeats is None else self._repeats.state.rate > 0
        moves = boost_moves(cosine, repeated, clock.schedule(), clock.state.window_steps, self._constants) * rows
        learning = evidence.sums[..., 0] > 0
        # New matrices start high, so they rise only where no trained one learns.
        rising = trained | ~(trained & learning & self._matrices).any(1, keepdims=True)
        moves = np.where(rising, moves[:, None], np.minimum(moves[:, None], 0))
        state.log_boost = np.clip(state.log_boost + moves * learning, 0, math.log(self._constants.most_boost))

    def readings(self, clock: Clock) -> dict[str, np.ndarray]:
        return {"log-structure": np.log(self.state.structure)}

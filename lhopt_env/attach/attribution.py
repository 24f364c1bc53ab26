"""Which readings led an agent to move a tensor's rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lhopt_env.attach.history import Entry
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.policy.actor import TENSOR
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.network import Policy

# A reading is named if it accounts for this share of the move, or if the moves correlate with it this strongly.
LEAST_SHARE, LEAST_CORRELATION = 0.1, 0.9
FEWEST_DECISIONS = 8


class Reason(NamedTuple):
    reading: str
    high: bool


class Attribution:
    """Of the decisions in a `history` that had the present observations and actions."""

    def __init__(self, core: InnerOptimizer, history: Sequence[Entry], agent: Agent | None) -> None:
        self._hyper, layout = core.hyper, core.statistics.layout
        self._own, self._row = layout.names(0), list(layout.row_names)
        names, actions = layout.names(core.hyper.rows.count), core.hyper.count_actions()
        entries = [e for e in history if [*e["observation"]] == names and len(e["moves"]) == actions and "rates" in e]
        self._seen = np.array([[*entry["observation"].values()] for entry in entries]).reshape(-1, len(names))
        self._moves = np.array([entry["moves"] for entry in entries]).reshape(-1, actions)
        self._counted = np.array([entry["schedule"] ** (2 * core.clock.windows.geometric) for entry in entries])
        self._effects = self._ablate(agent) if isinstance(agent, Policy) and entries else None

    def _ablate(self, policy: Policy) -> np.ndarray | None:
        """`[decisions, readings, actions]`: what each reading added, against its mean in the policy's training.

        It is taken from the others and added to none, since one of two readings that agree is never missed.
        """
        self._usual = policy.weights.get(f"{TENSOR}centre", policy.weights["centre"])
        own, width, count, player = len(self._own), len(self._row), len(self._usual), policy.fork()
        entries = np.zeros((count, self._seen.shape[1]), dtype=bool)
        for index in range(count):
            entries[index, index if index < own else slice(index + 1, None, width)] = True
        # Which entries each variant replaces: none, all, one reading's, and all but one reading's.
        every = entries.any(0, keepdims=True)
        replaced, usual = np.concatenate([every & False, every, entries, every & ~entries]), self._usual @ entries
        moves = np.array([player.act(np.where(replaced, usual, observation)) for observation in self._seen])
        made, usual_moves, without, alone = np.split(moves, [1, 2, 2 + count], axis=1)
        # A run that was resumed under this policy holds another one's moves.
        its_own = np.isclose(made[:, 0], self._moves, atol=1e-4).all(1)
        return (made - without + alone - usual_moves) / 2 * its_own[:, None, None] if its_own.any() else None

    def _readings(self, param: int) -> tuple[list[str], np.ndarray]:
        """The run's and then the tensor's own, with their `[decisions, readings]` values."""
        own, width, rows = len(self._own), len(self._row), self._hyper.rows.indices.tolist()
        first = own + width * rows.index(param) if param in rows else 0
        columns = [*range(own), *(range(first + 1, first + width) if param in rows else ())]
        return [*self._own, *self._row[1:]][: len(columns)], self._seen[:, columns]

    def reasons(self, param: int, log_move: float) -> list[Reason]:
        """Up to two, for a parameter whose rate has moved by this log-factor in all."""
        (names, values), reaches = self._readings(param), self._hyper.moving_rate_of(param) * np.sign(log_move)
        if self._effects is not None:
            # The decisions that went that way. Later corrections would cancel their reasons.
            weights = self._counted * (self._moves @ reaches > 0)
            effects = (self._effects @ reaches * weights[:, None])[:, : len(names)]
            high = (effects.clip(0) * (values - self._usual[: len(names)])).sum(0) > 0
            strengths, least, most = effects.sum(0), LEAST_SHARE * abs(log_move), 2
        elif len(values) >= FEWEST_DECISIONS:
            # The user's own code is not called again, so all that can be seen is what its moves went with.
            with np.errstate(invalid="ignore", divide="ignore"):
                correlations = np.nan_to_num(np.corrcoef(self._moves @ reaches, values.T)[0, 1:])
            high, strengths, least, most = correlations > 0, np.abs(correlations), LEAST_CORRELATION, 1
        else:
            return []
        # What never changes, or only echoes earlier moves, tells the user nothing.
        strengths *= (np.ptp(values, 0) > 0) & [not name.startswith("hyperparameters") for name in names]
        return [Reason(names[i], bool(high[i])) for i in np.argsort(-strengths)[:most] if strengths[i] >= least]

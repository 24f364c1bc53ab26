"""The averaged weights and the validation losses of a run, and what it does when those losses rise."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np
from torch import Tensor

from lhopt_env.attach.validation import Validator
from lhopt_env.attach.weights import ModelWeights
from lhopt_env.observers.ranks import Ranks
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.restraint import Restraint
from lhopt_env.optim.invalid.buffers import BufferKeeper

# The loss has risen once it was over its best by this share so many times in a row. Less would answer noise too.
MARGIN, PATIENCE = 0.01, 2
# The run must also have grown by this factor since its best loss and since its last answer.
WAIT = 1.4

logger = logging.getLogger("lhopt_env")


@dataclass
class Record:
    """A loss that is not finite counts as infinite."""

    best: float = math.inf
    best_step: int = 0
    latest: float | None = None
    latest_step: int = 0
    interval: int = 0
    worse_in_a_row: int = 0
    response_step: int = 0
    response: str | None = None
    """What was done since the last decision."""
    ended_at: int | None = None
    """The budget whose end has been dealt with."""


class Evaluation:
    """`average` is the user's wish, if they have one. `buffers` is told when the model's are put back."""

    def __init__(
        self, weights: ModelWeights, buffers: BufferKeeper, validator: Validator | None, average: bool | None
    ) -> None:
        self._weights, self._buffers, self._validator, self._wish = weights, buffers, validator, average
        self._record = Record()
        # What has to wait until the model holds its own weights again.
        self._unanswered = self._unfinished = False
        self.inside = False
        """Whether the model holds the average."""

    def follow(self, core: InnerOptimizer, parameters: Sequence[Tensor], ranks: Ranks | None) -> None:
        """Whenever the core, its budget or its ranks have changed."""
        self._core, self._ranks, average = core, ranks, core.average
        self._weights.follow(parameters, core.params)
        wanted = average.kept or average.state.count[0] or core.clock.open_ended or self._validator
        average.kept = bool(wanted) if self._wish is None else self._wish

    def before_step(self) -> None:
        if self._record.best < math.inf:
            self._weights.keep_thawed()

    def after_step(self) -> None:
        if self._core.average.kept:
            self._core.average.add_statistics(self._weights.statistics())

    def begin_average(self) -> bool:
        """Returns whether the run had none, and needs one."""
        if self._wish is False:
            raise ValueError("This LHOpt was made with average=False, so it has no averaged weights.")
        late = not (self._core.average.kept or self._core.clock.cooled[0])
        self._core.average.kept |= late
        return late

    @contextmanager
    def averaged(self) -> Iterator[None]:
        if self.inside:
            yield
            return
        core, self.inside = self._core, True
        try:
            with self._weights.holding(core.average if core.average.kept and not core.clock.cooled[0] else None):
                yield
        finally:
            self.inside = False
        if self._unanswered:
            self._respond()
        if self._unfinished:
            self.finish()

    def report(self, loss: float) -> None:
        """Of the weights that the model holds. All ranks must call."""
        core, record, step = self._core, self._record, int(self._core.clock.state.steps[0])
        if self._ranks is not None:
            loss = float(self._ranks.sum(np.array([loss]))[0] / self._ranks.size)
        core.report_validation(np.array([loss]), np.ones(1, dtype=bool))
        record.latest = loss = loss if math.isfinite(loss) else math.inf
        record.latest_step, record.interval = step, step - record.latest_step
        if loss == record.best == math.inf:
            warnings.warn("No validation loss has been finite yet, so LHOpt has no best weights to keep.", stacklevel=2)
        if loss < record.best:
            record.best, record.best_step = loss, step
            self._restraint.state.best_rates[:] = core.hyper.values["lr"]
            self._weights.keep_best()
        record.worse_in_a_row = (record.worse_in_a_row + 1) * (loss > record.best + MARGIN * abs(record.best))
        self._unanswered = True
        if not self.inside:
            self._respond()

    @property
    def _restraint(self) -> Restraint:
        return cast(Restraint, self._core.heuristics[Restraint.name])

    def _validate(self, validator: Validator) -> None:
        with self.averaged():
            self.report(validator(self._core.params[0].weight.device))

    def before_decision(self) -> dict[str, Any]:
        """Returns what goes into the history."""
        if self._validator is not None and self._validator.affordable(self._ranks):
            self._validate(self._validator)
        record, response, self._record.response = self._record, self._record.response, None
        return {} if record.latest is None else {"validation": record.latest, "response": response}

    def finish(self) -> None:
        """Leaves the best weights in the model, once for each budget."""
        clock, average = self._core.clock, self._core.average
        self._unfinished = self.inside
        if self.inside or not clock.finished[0] or self._record.ended_at == clock.budget:
            return
        if average.kept and clock.state.changed_at[0] and not clock.cooled[0]:
            self._weights.take(average)
            self._buffers.keep()
        self._respond() if self._validator is None else self._validate(self._validator)
        self._record.ended_at = clock.budget

    def _respond(self) -> None:
        core, record, self._unanswered = self._core, self._record, False
        if record.latest is None or record.latest <= record.best:
            return
        step, response = int(core.clock.state.steps[0]), f"went back to the weights of step {record.best_step}"
        if core.clock.finished[0]:
            # A loop that is about to validate its last weights may find them the best.
            if record.worse_in_a_row < PATIENCE and step - record.latest_step >= max(record.interval, 1):
                return
        elif record.worse_in_a_row < PATIENCE or step < WAIT * max(record.best_step, record.response_step):
            return
        else:
            self._restraint.tighten()
            core.hyper.refresh()
            response += ", lowered the rate and raised the weight decay"
        logger.warning("The validation loss rose from %.6g to %.6g, so LHOpt %s.", record.best, record.latest, response)
        self._weights.go_back(core.average)
        self._buffers.keep()
        record.latest, record.worse_in_a_row, record.response, record.response_step = record.best, 0, response, step

    def save(self) -> dict[str, Any]:
        buffers = {"statistics": self._core.average.statistics, "best_buffers": self._weights.best_buffers}
        lists = {name: {key: tensor.tolist() for key, tensor in kept.items()} for name, kept in buffers.items()}
        return {"record": asdict(self._record), **lists}

    def resumed(self, saved: Mapping[str, Any], core: InnerOptimizer) -> "Evaluation":
        """One that goes on from `saved`, in a new `core`. This one is left as it is."""
        other = Evaluation(copy.copy(self._weights), self._buffers, self._validator, self._wish)
        other._record = Record(**saved["record"])
        other._weights.best_buffers = self._weights.buffers_from(saved["best_buffers"])
        core.average.kept, core.average.statistics = (
            self._core.average.kept,
            self._weights.buffers_from(saved["statistics"]),
        )
        return other

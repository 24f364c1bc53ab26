"""The averaged weights and the validation of a run, and which weights it ends on."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor, nn

from lhopt_env.attach.best import BestWeights
from lhopt_env.attach.displaced import Displaced, save_displaced
from lhopt_env.attach.edits import Edits
from lhopt_env.attach.losses import NONE, ON_FRESH_DATA, USUAL, Doubt, Losses
from lhopt_env.attach.validation import Validator
from lhopt_env.attach.weights import ModelWeights
from lhopt_env.observers.ranks import Ranks
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.choice import repeats_of
from lhopt_env.optim.invalid.buffers import BufferKeeper

logger = logging.getLogger("lhopt_env")


class Evaluation:
    """`average` is the user's wish, if they have one. `buffers` is told when the model's are put back."""

    def __init__(
        self, weights: ModelWeights, buffers: BufferKeeper, validator: Validator | None, average: bool | None
    ) -> None:
        self._weights, self._buffers, self._validator, self._wish = weights, buffers, validator, average
        self.losses, self._best, self._edits = Losses(), BestWeights(weights), Edits()
        # Whether `validate` may have changed since it gave the best loss, and whether the end waits for the weights.
        self._doubtful = self._ending = False
        self.inside = False
        """Whether the model holds the average."""
        self._ended_by_caller = False
        self._displaced: Displaced | None = None
        """Waits for the model to be loaded, until the run goes on."""

    def expect_end(self, model: nn.Module) -> None:
        self._ended_by_caller = True
        self._weights.set_model(model)

    def follow(self, core: InnerOptimizer, parameters: Sequence[Tensor], ranks: Ranks | None) -> None:
        """Whenever the core, its budget or its ranks have changed."""
        self._core, self._ranks, average = core, ranks, core.average
        self._weights.follow(parameters, core.params)
        wanted = average.kept or average.state.count[0] or core.clock.open_ended or self._validator
        average.kept = bool(wanted) if self._wish is None else self._wish

    @property
    def _step(self) -> int:
        return int(self._core.clock.state.steps[0])

    def before_step(self) -> list[Tensor]:
        """What `see` needs on the host."""
        average, self._displaced = self._core.average, None
        if not average.kept:
            return []
        if (frozen := [not parameter.requires_grad for parameter in self._weights.parameters]) != average.frozen:
            average.freeze(frozen)
        return [self._edits.sample(self._weights.own())]

    def see(self, found: Sequence[np.ndarray]) -> None:
        if found and (edited := self._edits.edited(found[0])):
            self._core.average.restart(edited)

    def after_step(self) -> None:
        if self._core.average.kept:
            self._edits.after_step()
            self._core.average.add_statistics(self._weights.statistics())

    def _follow_edits(self) -> None:
        self._core.average.restart(self._edits.between_steps(self._weights.own()))

    def begin_average(self) -> bool:
        """Returns whether the run had none, and needs one."""
        if self._wish is False:
            raise ValueError("This LHOpt was made with average=False, so it has no averaged weights.")
        late = not (self._core.average.kept or self._core.clock.cooled[0])
        self._core.average.kept |= late
        return late

    @property
    def _has_average(self) -> bool:
        return self._core.average.kept and not self._core.clock.cooled[0]

    @contextmanager
    def averaged(self, in_step: bool = False) -> Iterator[None]:
        """`in_step`, the loop has yet to mask or clamp the latest update, which is therefore left out."""
        if self.inside:
            yield
            return
        self._follow_edits()
        self.inside = True
        try:
            with self._weights.holding(self._core.average if self._has_average else None, not in_step):
                yield
        finally:
            self.inside = False
        if self._ending:
            self.finish()

    @contextmanager
    def with_buffers_of_last_step(self) -> Iterator[None]:
        with self._weights.holding(None):
            self._buffers.restore()
            yield

    def _mean(self, loss: float) -> float:
        if self._ranks is not None:
            loss = float(self._ranks.sum(np.array([loss]))[0] / self._ranks.size)
        return loss if math.isfinite(loss) else math.inf

    def report(self, loss: float) -> None:
        """Of the weights that the model holds. All ranks must call."""
        self._add(self._mean(loss))
        self.finish()

    def _add(self, loss: float) -> None:
        self._core.report_validation(np.array([loss]), np.ones(1, dtype=bool))
        if not self.has_best() and loss == math.inf:
            warnings.warn("No validation loss has been finite yet, so LHOpt has no best weights to keep.", stacklevel=2)
        if self.losses.add(loss, self._step, self.inside and self._has_average):
            self._best.keep()

    def has_best(self) -> bool:
        """A model that was pruned, or has gained or lost parts, is in another stage."""
        if self.losses.best < math.inf and not self._best.fit():
            self._forget_best()
        return self.losses.best < math.inf

    def _forget_best(self) -> None:
        self.losses.forget_best()
        self._best.forget()

    def begin_stage(self) -> None:
        """The run goes on past its planned end, perhaps on other data. Only `validate` can score its best again."""
        self._doubtful, self.losses.ended = True, False
        if self._validator is None:
            self._forget_best()

    def _score(self, validator: Validator) -> float:
        return self._mean(validator(self._core.params[0].weight.device))

    def _score_best_again(self, validator: Validator) -> None:
        if self.has_best():
            with self._weights.holding(None), self._best.tried():
                self.losses.best = self._score(validator)
        self._doubtful = False

    def before_decision(self) -> dict[str, Any]:
        """Returns what goes into the history."""
        self.losses.ended = False
        if (validator := self._validator) is not None and validator.affordable(self._ranks):
            if self._doubtful:
                self._score_best_again(validator)
            with self.averaged(in_step=True):
                self._add(self._score(validator))
        return {} if self.losses.latest is None else {"validation": self.losses.latest}

    def finish(self) -> None:
        """Ends a run whose budget is spent, as soon as the model holds its own weights."""
        clock, losses = self._core.clock, self.losses
        self._ending = self.inside
        if self.inside or not clock.finished[0] or losses.ended:
            return
        if self._validator is not None:
            self.end()
        elif not self._ended_by_caller:
            # A loop that is about to validate its last weights may find them the best.
            if self._step - losses.latest_step < max(losses.interval, 1) or losses.has_risen(self._doubt, 2):
                self._end_on_reports()
            losses.ended = losses.latest is not None and losses.latest_step == self._step

    def end(self) -> None:
        """Leaves the best weights in the model. All ranks must call."""
        if self.losses.ended:
            return
        try:
            if self._validator is not None:
                self._end_on_scores(self._validator)
        finally:
            # Also where `validate` was interrupted.
            self._end_on_reports()
            self.losses.ended = True

    def _end_on_scores(self, validator: Validator) -> None:
        losses, earlier = self.losses, self.losses.best
        self._score_best_again(validator)
        if self._has_average:
            with self.averaged():
                self._add(self._score(validator))
        with self._weights.holding(None):
            last = self._score(validator)
        if last == losses.best <= earlier:
            losses.forget_best()
        self._add(last)
        if losses.since_best:
            self._go_back()

    @property
    def _doubt(self) -> Doubt:
        """A framework and `validate` score the same examples each time."""
        if self._ended_by_caller or self._validator is not None:
            return NONE
        repeats = repeats_of(self._core)
        return ON_FRESH_DATA if repeats and repeats.state.batch[0] and not repeats.state.rate[0] else USUAL

    def _end_on_reports(self) -> None:
        losses = self.losses
        if losses.has_risen(self._doubt) or (losses.best_is_average and not losses.since_best and self._has_average):
            self._go_back()

    def _go_back(self) -> None:
        losses = self.losses
        if not self.has_best():
            return
        if losses.best_step < losses.latest_step:
            said = "LHOpt went back to the weights of step %d, whose validation loss was %.6g. The latest was %.6g."
            logger.warning(said, losses.best_step, losses.best, losses.latest)
        self._best.restore()
        self._buffers.keep()
        self._core.average.restart(range(len(self._core.params)))
        losses.abandoned = losses.since_best or losses.abandoned
        losses.latest, losses.since_best, losses.best_is_average = losses.best, [], False

    def count_tensors(self) -> int:
        return len(self._weights.entries())

    def save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Plain values, and tensors."""
        sharded = any(param.shard for param in self._core.params)
        if not self.inside:
            self._follow_edits()
        tensors = {
            "best": self._best.save() if self.has_best() else {},
            "extra_states": self._best.extra_states,
            "statistics": dict(self._core.average.statistics),
            "displaced": save_displaced(self._weights),
            # Each rank has a sample of its own.
            "edits": {} if sharded else self._edits.save(),
        }
        return {"losses": asdict(self.losses), "validated": self._validator is not None}, tensors

    def after_loading(self, tensors: Mapping[str, Any]) -> None:
        self._buffers.begin()
        if saved := tensors["displaced"]:
            self._displaced = Displaced(self._weights, copy.deepcopy(saved), self._buffers.copy)

    def resumed(
        self, saved: Mapping[str, Any], tensors: Mapping[str, Any], core: InnerOptimizer, parameters: Sequence[Tensor]
    ) -> "Evaluation":
        """One that goes on from what `save` gave, in a new `core`. This one is left as it is."""
        other = Evaluation(copy.copy(self._weights), self._buffers, self._validator, self._wish)
        core.average.kept, core.average.statistics = self._core.average.kept, copy.deepcopy(tensors["statistics"])
        other.follow(core, parameters, None)
        other.losses, other._edits = Losses(**saved["losses"]), Edits(**tensors["edits"])
        other._best, other._doubtful = BestWeights(other._weights, tensors["best"], tensors["extra_states"]), True
        other._ended_by_caller = self._ended_by_caller
        if saved["validated"] and self._validator is None:
            other._forget_best()
        return other

"""The one guard: what is undone, recorded, logged and raised when a step is skipped."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from lhopt_env.devices import read
from lhopt_env.observers.ranks import Ranks
from lhopt_env.optim.invalid.buffers import BufferKeeper
from lhopt_env.optim.invalid.counts import InvalidSteps
from lhopt_env.optim.invalid.debugger import BACKWARD, Cause, Debugger
from lhopt_env.optim.params import Gradients, Param, plain_path

KEPT_SKIPS = 100
NAMED_MODULES = 6

logger = logging.getLogger("lhopt_env")


class InvalidGradientError(RuntimeError):
    """More steps in a row had a gradient that was not finite than `max_consecutive_invalid` allows."""


class Skip(NamedTuple):
    """One step that was dropped."""

    step: int
    modules: tuple[str, ...]
    """Those with a gradient that was not finite. Without a model: "parameter 3", counting from 0."""
    left: int
    """How many more in a row would be skipped; -1 if this one ended the run."""
    overflow: bool
    """Whether it is put down to a float16 loss scale that is still falling. That uses up no patience."""
    cause: str | None
    """In debug mode, where the first bad value arose."""

    def __str__(self) -> str:
        more = len(self.modules) - NAMED_MODULES
        places = ", ".join(self.modules[:NAMED_MODULES]) + (f" and {more} more" if more > 0 else "")
        found = f"The gradient of step {self.step} was not finite" + (f" in {places}." if places else ".")
        if self.overflow:
            return f"{found} It was skipped, and the loss scale is falling."
        if self.cause:
            return f"{found} First bad value: {self.cause}. Debug mode stops here, with 0 skips left."
        if self.left < 0:
            return f"{found} There are 0 skips left. Set debug=True to find the first bad value."
        return f"{found} It was skipped, with {self.left} more skips left in a row."


def _owner(index: int, param: Param) -> str:
    path = plain_path(param.names[0]) if param.names else f"parameter {index}"
    return path.rpartition(".")[0] or path


class StepGuard:
    """Undoes what an invalid step's forward pass did to the model, and finds out what went wrong."""

    def __init__(self, model: nn.Module | None, patience: int, debug: bool) -> None:
        if debug and model is None:
            raise ValueError("debug=True needs the model itself, not only its parameters.")
        self.buffers, self.patience = BufferKeeper(model), 0 if debug else patience
        self.debugger = Debugger(model) if debug and model is not None else None
        self.skips: list[Skip] = []
        self._invalid, self._fewest_left = 0, self.patience

    def accept(self) -> None:
        self.buffers.keep()
        if self.debugger is not None:
            self.debugger.next_step(valid=True)

    def reject(
        self,
        counts: InvalidSteps,
        step: int,
        params: Sequence[Param],
        gradients: Gradients,
        loss: float | None,
        overflow: bool,
        ranks: Ranks | None = None,
    ) -> Skip:
        """For the invalid step that `counts` has just checked. All `ranks` must call, and get one answer."""
        self.buffers.restore()
        bad, cause = _not_finite(gradients), None
        if self.debugger is not None:
            cause = self.debugger.cause(loss)
            self.debugger.next_step(valid=False)
        if ranks is not None:
            bads, causes, overflows = zip(*ranks.gather((bad, cause, overflow)), strict=True)
            bad, overflow = set().union(*bads), any(overflows)
            if cause is not None:
                rank = min(range(ranks.size), key=lambda rank: causes[rank].stage)
                cause = Cause(causes[rank].stage, f"{causes[rank].text}, on rank {rank}")
        # No scale mends what went wrong before the backward pass.
        overflow = overflow and (cause is None or cause.stage == BACKWARD)
        modules = tuple(dict.fromkeys(_owner(index, params[index]) for index in sorted(bad)))
        if overflow:
            counts.excuse(skipped=True)
        left = self.patience - int(counts.state.in_a_row[0])
        skip = Skip(step, modules, left, overflow, cause.text if cause and not overflow else None)
        self.skips = [*self.skips[1 - KEPT_SKIPS :], skip]
        return skip

    def announce(self, skip: Skip) -> None:
        """Raises if patience has ended. Else logs skip 1, 2, 4, 8 and so on, and any that halves the fewest left."""
        if skip.overflow:
            logger.debug("%s", skip)
            return
        if skip.left < 0:
            count = self.patience + 1
            reason = f" That is {count} steps in a row, and max_consecutive_invalid is {self.patience}."
            raise InvalidGradientError(f"{skip}{'' if skip.cause else reason} No invalid step has changed the weights.")
        self._invalid += 1
        closer = 2 * skip.left < self._fewest_left
        if closer:
            self._fewest_left = skip.left
        if closer or self._invalid.bit_count() == 1:
            logger.warning("%s Invalid steps so far: %d.", skip, self._invalid)

    def remove(self) -> None:
        self.buffers.remove()
        if self.debugger is not None:
            self.debugger.remove()


def _not_finite(gradients: Gradients) -> set[int]:
    present = {index: g.values() if g.is_sparse else g for index, g in enumerate(gradients) if g is not None}
    found = read([values.isfinite().all() for values in present.values()])
    return {index for index, finite in zip(present, found, strict=True) if not finite[0]}

"""What the framework helpers share: losses and the run's length go to `LHOpt`, and what it does goes to a logger."""

import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lhopt_env.attach.groups import flattened
from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.attach.saved_run import unpack
from lhopt_env.observers.shards import is_sharded

_USUAL_MONITOR = r"(val|valid|validation|eval)[_/]loss(/dataloader_idx_0)?"


class Relay:
    """Makes an `LHOpt` and hooks into its `step`, to which frameworks pass no loss or only the last micro-batch's.

    Args:
        params: For `LHOpt`, as are the `keywords`.
        length: Gives the run's calls of `step`, or `None` if they are not known. `total_steps` overrules it.
        log: Takes metrics and their step.
        monitor: The name of the validation loss, "auto" for a usual one, or `None`.
        prefix: Of the metrics' names.
    """

    def __init__(
        self,
        params: nn.Module | Any,
        keywords: dict[str, Any],
        length: Callable[[], int | None],
        log: Callable[[dict[str, float], int], None],
        monitor: str | None = None,
        prefix: str = "lhopt",
    ) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric or None, not {monitor!r:.80}.")
        if keywords.get("validate") is not None and monitor not in ("auto", None):
            raise ValueError(f"monitor={monitor!r} and validate= would be two validation losses. Give one of them.")
        self._planned = None if "total_steps" in keywords else length()
        self.optimizer = optimizer = LHOpt(params, **dict[str, Any](total_steps=self._planned) | keywords)
        self._log, self._prefix = log, prefix
        self._monitor = monitor if keywords.get("validate") is None else None
        self._loss: Tensor | None = None
        self._decisions = self._skipped = 0
        self._trained_since_report = self._ever_reported = False
        self._other_metrics: set[str] = set()
        optimizer.expect_accumulation()
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def add_loss(self, share: Tensor) -> None:
        """A micro-batch's loss, already divided by the number that the framework accumulates."""
        # An earlier loss that left no gradient here was another optimiser's. FSDP holds gradients back as they add up.
        if self._loss is None or all(
            p.grad is None and not is_sharded(p) for p in flattened(self.optimizer.param_groups)
        ):
            self._loss = share.detach()
        else:
            self._loss = self._loss + share.detach()

    def follow_length(self) -> None:
        """For a helper that calls `plan`: a state with a larger budget loads too, since `plan` then shortens it."""

        def make_room(_: Any, state_dict: dict[str, Any]) -> None:
            if self._planned and (saved := unpack(state_dict)["total_steps"]) and saved > self._planned:
                self.optimizer.total_steps = self._planned = saved

        self.optimizer.register_load_state_dict_pre_hook(make_room)

    def plan(self, steps_left: int | None) -> None:
        """Moves the budget if the framework's end has moved. Until then, a budget that the user set stands."""
        if self._planned and steps_left and (total := self.optimizer.steps + steps_left) != self._planned:
            self._planned = total
            # With `update_cost` the run may have spent more than that already.
            with suppress(ValueError):
                self.optimizer.total_steps = total

    def validation_loss(self, metrics: Mapping[str, Any]) -> Any:
        """The monitored metric, or `None` if it is absent or the weights have not changed since the last report."""
        if self._monitor is None or not self._trained_since_report:
            return None
        pattern = _USUAL_MONITOR if self._monitor == "auto" else f"(eval_)?{re.escape(self._monitor)}"
        self._other_metrics |= metrics.keys()
        return next((value for name, value in metrics.items() if re.fullmatch(pattern, name)), None)

    def report(self, value: Any) -> None:
        self._trained_since_report, self._ever_reported = False, True
        self.optimizer.report(value)

    def _check_monitor(self) -> None:
        """At the step after a validation, which may have come in parts, one for each data set."""
        if self._monitor is None or self._ever_reported or not self._other_metrics:
            return
        advice = f"among the metrics {sorted(self._other_metrics)}. Name it with monitor=, or pass monitor=None."
        if self._monitor != "auto":
            raise ValueError(f"LHOpt did not find its validation loss {self._monitor!r} {advice}")
        warnings.warn(f"LHOpt did not find a validation loss {advice}", stacklevel=2)
        self._monitor = None

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_monitor()
        self._decisions, self._skipped = len(self.optimizer.history), self.optimizer.skipped_steps
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def summed() -> Tensor | None:
            result = closure() if closure else None
            loss, self._loss = self._loss, None
            return result if loss is None else loss

        return args[:1], kwargs | {"closure": summed}

    def _after_step(self, *_: Any) -> None:
        self._trained_since_report = True
        optimizer, values, statistics = self.optimizer, {}, {}
        if len(optimizer.history) > self._decisions:
            decision = optimizer.history[-1]
            values, statistics = decision["hyperparameters"] | {"loss": decision["loss"]}, decision["observation"]
        elif optimizer.skipped_steps == self._skipped:
            return
        values["skipped-steps"] = optimizer.skipped_steps
        metrics = {f"{self._prefix}/{name}": float(value) for name, value in values.items() if value is not None}
        metrics |= {f"{self._prefix}-statistics/{name}": value for name, value in statistics.items()}
        self._log(metrics, optimizer.steps)

"""What the framework helpers share: losses and the run's length go to `LHOpt`, and what it does goes to a logger."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from lhopt_env.attach.groups import flattened
from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.attach.saved_run import unpack
from lhopt_env.observers.shards import is_sharded
from lhopt_env.policy.settings import TENSOR_SCOPE


def _over_tensors(observation: Mapping[str, float]) -> dict[str, float]:
    """With the tensors' rows as one mean. A large model would else give a logger thousands of curves."""
    columns = defaultdict(list)
    for name, value in observation.items():
        row, _, entry = name.partition("/")
        if not TENSOR_SCOPE.fullmatch(row):
            columns[name].append(value)
        elif entry != "present" and observation[f"{row}/present"]:
            columns[f"tensors/{entry}"].append(value)
    return {name: fmean(values) for name, values in columns.items()}


class Relay:
    """Makes an `LHOpt` and hooks into its `step`, to which frameworks pass no loss or only the last micro-batch's.

    Args:
        params: For `LHOpt`, as are the `keywords`.
        length: Gives the run's calls of `step`, or `None` if they are not known. `total_steps` overrules it.
        log: Takes metrics and their step.
        monitor: The name of the validation loss, or `None`.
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
        if keywords.get("validate") is not None and monitor is not None:
            raise ValueError(f"monitor={monitor!r} and validate= would be two validation losses. Give one of them.")
        self._plans = "total_steps" not in keywords
        keywords = keywords | {"total_steps": length()} if self._plans else keywords
        self.optimizer = optimizer = LHOpt(params, **keywords)
        self._log, self._prefix, self._monitor = log, prefix, monitor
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

    def follow_caller(self, model: nn.Module) -> None:
        """For a helper that calls `plan` and `optimizer.end`. A state then loads with the plan that it had."""

        def take_plan(_: Any, state_dict: dict[str, Any]) -> None:
            self.optimizer.planned_steps = unpack(state_dict)["first_total_steps"]

        self.optimizer.expect_end(model)
        if self._plans:
            self.optimizer.register_load_state_dict_pre_hook(take_plan)

    def plan(self, steps_left: int | None) -> None:
        """Moves the budget if the framework's end has moved. Until then, a budget that the user set stands."""
        optimizer = self.optimizer
        total = steps_left and optimizer.steps + steps_left
        if self._plans and total != 0 and total != optimizer.planned_steps:
            optimizer.planned_steps = total
            # With `update_cost` the run may have spent more than that already.
            with suppress(ValueError):
                optimizer.total_steps = total

    def validation_loss(self, metrics: Mapping[str, Any]) -> Any:
        """The monitored metric, or `None` if it is absent or the weights have not changed since the last report."""
        if self._monitor is None or not self._trained_since_report:
            return None
        self._other_metrics |= metrics.keys()
        return metrics.get(self._monitor, metrics.get(f"eval_{self._monitor}"))

    def report(self, value: Any) -> None:
        self._trained_since_report, self._ever_reported = False, True
        self.optimizer.report(value)

    def _check_monitor(self) -> None:
        """At the step after a validation, which may have come in parts, one for each data set."""
        if self._other_metrics and not self._ever_reported:
            raise ValueError(
                f"LHOpt did not find its validation loss {self._monitor!r} among the metrics "
                f"{sorted(self._other_metrics)}. Name one of them with monitor=, or leave that out."
            )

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
            values = {
                name: value for name, value in decision["hyperparameters"].items() if not TENSOR_SCOPE.search(name)
            }
            values, statistics = values | {"loss": decision["loss"]}, _over_tensors(decision["observation"])
        elif optimizer.skipped_steps == self._skipped:
            return
        values["skipped-steps"] = optimizer.skipped_steps
        metrics = {f"{self._prefix}/{name}": float(value) for name, value in values.items() if value is not None}
        metrics |= {f"{self._prefix}-statistics/{name}": value for name, value in statistics.items()}
        self._log(metrics, optimizer.steps)

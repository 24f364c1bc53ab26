"""What the framework helpers share: the loss on its way to `LHOpt`, and its decisions on their way to a logger."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lhopt_env.attach.lhopt import LHOpt


class Relay:
    """Hooks into `optimizer.step`, to which frameworks pass no loss or only the last micro-batch's."""

    def __init__(self, optimizer: LHOpt, log: Callable[[dict[str, float], int], None]) -> None:
        self._optimizer, self._log = optimizer, log
        self._loss: Tensor | None = None
        self._decisions = 0
        # The helper has worked out the budget, so the framework's accumulation needs no warning.
        optimizer._passes.remove()
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def add_loss(self, share: Tensor) -> None:
        """A micro-batch's loss, already divided by the number that the framework accumulates."""
        self._loss = share.detach() if self._loss is None else self._loss + share.detach()

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._decisions = len(self._optimizer.history)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def summed() -> Tensor | None:
            result = closure() if closure else None
            loss, self._loss = self._loss, None
            return result if loss is None else loss

        return args[:1], kwargs | {"closure": summed}

    def _after(self, *_: Any) -> None:
        for decision in self._optimizer.history[self._decisions :]:
            values = decision["hyperparameters"] | {"skipped-steps": self._optimizer.skipped_steps}
            if decision["loss"] is not None:
                values["loss"] = decision["loss"]
            metrics = {f"lhopt/{name}": float(value) for name, value in values.items()}
            metrics |= {f"lhopt-statistics/{name}": value for name, value in decision["observation"].items()}
            self._log(metrics, decision["step"])

"""`Monitor`: the statistics that a policy sees, for an optimiser of `torch.optim`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from lhopt_env.attach.attaching import bare_optimizer, before_update
from lhopt_env.attach.torch_statistics import TorchStatistics
from lhopt_env.observers.activations import Activations
from lhopt_env.observers.digests import digest
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.params import unwrap


class Monitor:
    """Samples every tracker, by module, at step 2 and then every `every` steps. It changes nothing in the run.

    Args:
        model: The model, for its modules' names and their activations.
        optimizer: An `Adam`, `AdamW`, `SGD` or `Muon` of `torch.optim`.
        log_dir: Where to write for TensorBoard. Of several ranks only the first writes.
        every: Steps between samples.
        scopes: The modules or roles to report on, beside "all". By default each module with parameters of its own.
        variance_threshold: For the tracker gradient-variance-fraction.

    Attributes:
        steps: Calls of `optimizer.step` so far. Set it on resuming, so that TensorBoard's curves carry on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        log_dir: str | Path | None = None,
        *,
        every: int = 500,
        scopes: Sequence[str] | None = None,
        variance_threshold: float = 1e-6,
    ) -> None:
        self._optimizer = bare_optimizer("Monitor", model, optimizer)
        if not isinstance(every, int | np.integer) or every < 1:
            raise ValueError(f"every must be a whole number of at least 1, not {every!r}.")
        scopes = [scopes] if isinstance(scopes, str) else scopes
        self._statistics = TorchStatistics(unwrap(model), self._optimizer, scopes, variance_threshold)
        self.steps, self._every, self._log_dir = 0, int(every), log_dir
        self._wait = 1
        self._updates_before = 0.0
        self._latest: dict[str, float] = {}
        # Hooks are on the model only between the two steps of a sample.
        self._activations: Activations | None = None
        self._writer: Any = None
        self._hook = before_update(self._optimizer, self._count)

    @never_compiled
    def _count(self, loss: Any) -> None:
        self.steps += 1
        self._wait -= 1
        if self._wait <= 0 or self._activations is not None:
            with torch.no_grad(), np.errstate(all="ignore"):
                self._observe()

    def _observe(self) -> None:
        if self._activations is not None:
            activations, self._activations = self._activations, None
            activations.remove()
            values = self._statistics.sample(self._updates_before + self.steps - 1, activations.take())
            if values is None:
                self._wait = 0
            else:
                self._latest = values
                self._write()
        if self._wait <= 0 and self._statistics.keep():
            if self.steps == 1 and self._optimizer.state:
                # The run began earlier, so the momentum's bias is taken to have worn off.
                self._updates_before = math.inf
            self._wait = self._every
            self._activations = Activations(self._statistics.modules, digest)
            self._activations.recording = True

    def _write(self) -> None:
        if self._log_dir is None or (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0):
            return
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import FileWriter

        self._writer = self._writer or FileWriter(str(self._log_dir))
        # One event for all values: add_scalar would write one each, at many times the cost.
        summary = Summary()
        for name, value in self._latest.items():
            summary.value.add(tag=name, simple_value=value)
        self._writer.add_summary(summary, self.steps)
        self._writer.flush()

    def latest(self) -> dict[str, float]:
        """The last sample, by `tracker/scope` or `kind/scope/field`. It is empty until two valid steps in a row."""
        return dict(self._latest)

    def remove(self) -> None:
        """Takes all hooks off the model and the optimiser, and closes the log."""
        self._hook.remove()
        if self._activations is not None:
            self._activations.remove()
        if self._writer is not None:
            self._writer.close()
        self._activations = self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

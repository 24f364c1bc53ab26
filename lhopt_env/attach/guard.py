"""`Guard`: skips the invalid steps of an optimiser that the user keeps."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.attaching import bare_optimizer, before_update, parameters_of, params_of
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.distributed.group import TrainingGroup, find_group
from lhopt_env.optim.distributed.wrappers import WrapperSearch
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.gradients import gradient_norms
from lhopt_env.optim.invalid.counts import InvalidSteps
from lhopt_env.optim.invalid.guard import Skip, StepGuard
from lhopt_env.optim.invalid.scaling import UsersScaler
from lhopt_env.optim.params import Param, unwrap

_ONLY = np.ones(1, dtype=bool)
_HANDLES_SCALING = "_step_supports_amp_scaling"


class Guard:
    """Makes `optimizer.step()` change nothing when a gradient is not finite. The loop stays as it is.

    A hook cannot cancel a step, so the guard sets the gradients to `None`, which the optimiser passes over. It also
    restores the buffers that the forward pass poisoned.

    Args:
        model: The model, for its modules' names and its buffers.
        optimizer: Any optimiser that leaves a parameter without a gradient alone.
        max_consecutive_invalid: Invalid steps in a row that are skipped. One more raises `InvalidGradientError`.
        debug: Raise at the first invalid step, and say where its first bad value arose. This is slow.

    Attributes:
        skipped_steps: So far.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_consecutive_invalid: int = 10,
        debug: bool = False,
    ) -> None:
        self._optimizer: Any = bare_optimizer("Guard", model, optimizer)
        if isinstance(self._optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS moves the weights between its evaluations, so one of its steps cannot be skipped.")
        if not isinstance(max_consecutive_invalid, int | np.integer) or max_consecutive_invalid < 0:
            raise ValueError(f"max_consecutive_invalid must be a whole number from 0, not {max_consecutive_invalid!r}.")
        self.skipped_steps = self._steps = 0
        self._model = unwrap(model)
        self._guard, self._scaler = StepGuard(self._model, int(max_consecutive_invalid), debug), UsersScaler()
        self._params: list[Param] = []
        self._counts, self._search = InvalidSteps(1, self._guard.patience), WrapperSearch(model, model.parameters())
        self._group: TrainingGroup | None = None
        self._hook = before_update(self._optimizer, self._check)
        # Otherwise a GradScaler leaves out the step on overflow, and poisoned buffers would stay.
        self._handled_scaling = getattr(self._optimizer, _HANDLES_SCALING, False)
        setattr(self._optimizer, _HANDLES_SCALING, True)

    @never_compiled
    @torch.no_grad()
    def _check(self, loss: Any) -> None:
        optimizer, parameters = self._optimizer, parameters_of(self._optimizer)
        if len(parameters) != len(self._params):
            self._params, self._group = params_of(self._model, parameters), find_group(parameters)
            self._search.remove()
        self._steps += 1
        gradients = [_values(parameter.grad) for parameter in parameters]
        scaling = []
        if getattr(optimizer, "found_inf", None) is not None:
            scaling = self._scaler.unscale(optimizer, gradients)
            optimizer.grad_scale = optimizer.found_inf = None
        norms, found = gradient_norms(gradients, also=scaling)
        invalid, overflow = self._scaler.judge(*found) if found else (False, False)
        invalid = invalid or not np.isfinite(norms[0])
        ranks = self._group.ranks if self._group else None
        if self._group and (not self._group.wrappers or self._group.unsynchronised):
            invalid = bool(self._group.ranks.sum(np.array([invalid]))[0])
        if self._counts.check(np.array([np.nan if invalid else 0]), _ONLY)[0]:
            self._guard.accept()
            return
        for parameter in parameters:
            parameter.grad = None
        value = loss.item() if isinstance(loss, Tensor) and loss.numel() == 1 else None
        skip = self._guard.reject(self._counts, self._steps, self._params, gradients, value, overflow, ranks)
        self.skipped_steps += 1
        self._guard.announce(skip)

    @property
    def skips(self) -> list[Skip]:
        """The latest 100 skipped steps."""
        return self._guard.skips

    def start_epoch(self) -> None:
        """Starts the count of invalid steps in a row again."""
        self._counts.start_epoch(_ONLY)

    def remove(self) -> None:
        """Leaves the model and the optimiser as they were before."""
        self._hook.remove()
        self._guard.remove()
        self._search.remove()
        setattr(self._optimizer, _HANDLES_SCALING, self._handled_scaling)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def _values(gradient: Any) -> Tensor | None:
    """The numbers that this rank stores for a gradient, not copied."""
    if gradient is None:
        return None
    if is_sharded(gradient):
        return gradient.to_local()
    values = gradient._values() if gradient.is_sparse else gradient
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values

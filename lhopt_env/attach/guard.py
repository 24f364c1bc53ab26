"""`Guard`: skips a stock optimiser's invalid steps."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.attaching import bare_optimizer, before_update, parameters_of, params_of
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.diagnosis import Sentry, Skip
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.params import Param, unwrap
from lhopt_env.optim.scaling import UsersScaler
from lhopt_env.optim.team import Team, find_team
from lhopt_env.optim.updater import gradient_norms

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
        self.skipped_steps = self._steps = self._in_a_row = 0
        self._model = unwrap(model)
        self._sentry, self._scaler = Sentry(self._model, int(max_consecutive_invalid), debug), UsersScaler()
        self._params: list[Param] = []
        self._team: Team | None = None
        self._hook = before_update(self._optimizer, self._check)
        # Otherwise a GradScaler leaves out the step on overflow, and poisoned buffers would stay.
        self._handled_scaling = getattr(self._optimizer, _HANDLES_SCALING, False)
        setattr(self._optimizer, _HANDLES_SCALING, True)

    @never_compiled
    @torch.no_grad()
    def _check(self, loss: Any) -> None:
        optimizer, parameters = self._optimizer, parameters_of(self._optimizer)
        if len(parameters) != len(self._params):
            self._params, self._team = params_of(self._model, parameters), find_team(parameters)
        self._steps += 1
        gradients = [_values(parameter.grad) for parameter in parameters]
        invalid = overflow = False
        if getattr(optimizer, "found_inf", None) is not None:
            invalid, overflow = self._scaler.unscale(optimizer, gradients)
            optimizer.grad_scale = optimizer.found_inf = None
        invalid = invalid or not np.isfinite(gradient_norms(gradients, 1)[0])
        ranks = self._team.ranks if self._team else None
        if self._team and (not self._team.wrappers or self._team.unsynchronised):
            invalid = bool(self._team.ranks.sum(np.array([invalid]))[0])
        if not invalid:
            self._in_a_row = 0
            self._sentry.accept()
            return
        for parameter in parameters:
            parameter.grad = None
        value = loss.item() if isinstance(loss, Tensor) and loss.numel() == 1 else None
        skip = self._sentry.reject(self._steps, self._params, gradients, value, overflow, self._in_a_row, ranks)
        self.skipped_steps += 1
        self._in_a_row += not skip.overflow
        self._sentry.announce(skip)

    @property
    def skips(self) -> list[Skip]:
        """The latest 100 skipped steps."""
        return self._sentry.skips

    def start_epoch(self) -> None:
        """Starts the count of invalid steps in a row again."""
        self._in_a_row = 0

    def remove(self) -> None:
        """Leaves the model and the optimiser as they were before."""
        self._hook.remove()
        self._sentry.remove()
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

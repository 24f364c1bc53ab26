"""Loss scaling for float16: telling an overflow, which a lower scale mends, from an invalid step."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import by_device

# After `unscale_` a GradScaler keeps its scale to itself. This many halvings bring any sensible start down to 1.
MOST_UNSEEN_HALVINGS = 64
# GradScaler's defaults.
FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


def _values(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [g.values() if g.is_sparse else g for g in gradients if g is not None]


@dataclass
class UsersScaler:
    """Follows a `GradScaler` through what it leaves on an optimiser that declares `_step_supports_amp_scaling`."""

    overflows_in_a_row: int = 0
    last_overflow: float = math.inf

    def unscale(self, optimizer: Any, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """Waits for no device. Gives what the scaler found, for `judge` once it has been read with the norm."""
        found, scale = torch.as_tensor(optimizer.found_inf), optimizer.grad_scale
        if scale is None:
            return [found]
        for each in by_device(_values(gradients)):
            torch._foreach_mul_(each, scale.reciprocal().reshape(()).to(each[0].device))
        return [found, scale]

    def judge(self, found_inf: np.ndarray, grad_scale: np.ndarray | None = None) -> tuple[bool, bool]:
        """Whether the scaler found a value that is not finite, and whether a lower scale may yet mend it."""
        scale = None if grad_scale is None else grad_scale.item()
        if not found_inf.item():
            self.overflows_in_a_row, self.last_overflow = 0, math.inf
            return False, False
        self.overflows_in_a_row += 1
        if scale is None:
            return True, self.overflows_in_a_row <= MOST_UNSEEN_HALVINGS
        if 0.5 < scale <= 1:
            warnings.warn(
                "The loss scale has fallen to 1. A GradScaler halves it at each poisoned batch too, until small "
                "gradients vanish. If such batches are common, lower its growth_interval, or use bfloat16.",
                stacklevel=2,
            )
        falling, self.last_overflow = 1 < scale < self.last_overflow, scale
        return True, falling


@dataclass
class OwnScaler:
    """The loss scale of a task that runs in float16. Unlike a `GradScaler`, it is not lowered by a poisoned batch."""

    scale: float = FIRST_SCALE
    calm: int = 0

    def unscale(self, gradients: Sequence[Tensor | None]) -> None:
        if present := _values(gradients):
            torch._foreach_mul_(present, 1 / self.scale)

    def update(self, valid: bool, loss: float) -> bool:
        """Returns whether the step overflowed."""
        overflow = not valid and math.isfinite(loss) and self.scale > 1
        self.calm = 0 if overflow else self.calm + valid
        if overflow:
            self.scale /= 2
        elif self.calm == GROWTH_INTERVAL:
            self.scale, self.calm = self.scale * 2, 0
        return overflow

"""Notices weights that the loop has loaded or set between two steps, whose average is then of another model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import joined

# Of each tensor.
SAMPLED = 32
# A mask or a clamp takes back at most the update. An edit is more than this many updates, and more than rounding.
UPDATES, ROUNDING = 2, 1e-3


class Edits:
    """Compares a sample of the weights from after a step with one from before the next."""

    def __init__(self, before: Tensor | None = None, after: Tensor | None = None) -> None:
        self._before = np.zeros(0) if before is None else before.cpu().numpy()
        self._after = after
        self._views: list[Tensor] = []
        self._lengths: list[int] = []

    @torch.no_grad()
    def sample(self, weights: Sequence[Tensor]) -> Tensor:
        """For `edited`, once it has been read. Passing over memory in steps of one size suits any dense layout."""
        if len(weights) != len(self._lengths):
            sizes = [weight.numel() if weight.element_size() > 1 else 0 for weight in weights]
            self._lengths = [min(size, SAMPLED) for size in sizes]
            self._strides = [max(1, (size - 1) // (SAMPLED - 1)) for size in sizes]
        layouts = zip(weights, self._lengths, self._strides, strict=True)
        self._views = [weight.as_strided((length,), (stride,)) for weight, length, stride in layouts if length]
        return joined(self._views if self._after is None else [*self._views, self._after])

    def edited(self, sample: np.ndarray) -> list[int]:
        """The indices of the weights. Some may have joined the end of the list since the last call."""
        now, after = sample[: (length := sum(self._lengths))], sample[length:]
        before, self._before = self._before, now
        if len(before) != len(after) or len(after) > length or (now[: len(after)] == after).all():
            return []
        owners = np.arange(len(self._lengths)).repeat(self._lengths)[: len(after)]
        edit, update, size = (np.bincount(owners, x * x) for x in (now[: len(after)] - after, after - before, after))
        return np.flatnonzero(edit > UPDATES**2 * update + ROUNDING**2 * size).tolist()

    def after_step(self) -> None:
        with torch.no_grad():
            self._after, self._views = joined(self._views), []

    def between_steps(self, weights: Sequence[Tensor]) -> list[int]:
        """`edited` at any other time. It waits for the device."""
        if self._after is None:
            return []
        update = self._after.cpu().double().numpy() - self._before
        edited = self.edited(self.sample(weights).cpu().double().numpy())
        self.after_step()
        self._before = self._before - np.pad(update, (0, len(self._before)))[: len(self._before)]
        return edited

    def save(self) -> dict[str, Any]:
        return {} if self._after is None else {"before": torch.from_numpy(self._before.copy()), "after": self._after}

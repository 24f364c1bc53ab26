"""Notices a loop that accumulates gradients by itself, in which a budget of batches would never be spent."""

from collections.abc import Sequence

from torch import Tensor

from lhopt_env.observers.hooks import HookOwner


class BackwardPasses(HookOwner):
    """Counts the backward passes between the first two steps. Before the first there may be a dry run."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        last = next(parameter for parameter in reversed(parameters) if parameter.requires_grad)
        self.hook(last.register_post_accumulate_grad_hook, self._add)
        self._count, self._stepped = 0, False
        self._gradient: Tensor | None = None

    def _add(self, parameter: Tensor) -> None:
        # A gradient that was dropped between two passes, as SAM drops it, is not accumulated.
        self._count = (self._count * (parameter.grad is self._gradient) + 1) * self._stepped
        self._gradient = parameter.grad if self._stepped else None

    def at_step(self) -> int:
        """The count, at the second step. At any other, zero."""
        if self._stepped and self._handles:
            self.remove()
            self._gradient = None
        count, self._count, self._stepped = self._count, 0, True
        return count

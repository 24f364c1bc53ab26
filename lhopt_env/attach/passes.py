"""Notices a loop that accumulates gradients by itself, in which a budget of batches would never be spent."""

from collections.abc import Sequence

from torch import Tensor


class BackwardPasses:
    """Counts the backward passes between the first two steps. Before the first there may be a dry run."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        last = next(parameter for parameter in reversed(parameters) if parameter.requires_grad)
        self._hook = last.register_post_accumulate_grad_hook(self._add)
        self._count, self._stepped, self.counting = 0, False, True

    def _add(self, parameter: Tensor) -> None:
        self._count += self._stepped

    def at_step(self) -> int:
        if self._stepped:
            self.remove()
        self._stepped = True
        return self._count

    def remove(self) -> None:
        self._hook.remove()
        self.counting = False

"""What an update rule is. It works on one bucket, whose tensors are flat: `[members, weights]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Coefficients(NamedTuple):
    """The numbers for one update: floats in a single run, and `[members, 1]` tensors in a population.

    A member that does not update has the first four zero, which leaves it as it is, bit for bit.
    """

    count: Any
    """The updates so far, this one included."""
    lr: Any
    mix: Any
    """1 - beta."""
    mix_two: Any
    weight_decay: Any
    adam_gain: Any
    """Both of Adam's bias corrections as one factor. They come from the products of all betas so far, since the usual
    `1 - beta ** step` is wrong once a beta has moved."""
    eps: Any
    """Epsilon, for the variance before its correction."""
    sgd_gain: Any
    """The momentum's bias correction, over the running RMS of the whole gradient."""
    scale: Any
    """The factor on the gradient, which clips it and takes the mean of an accumulation."""


class Kernels:
    """Runs a rule's inner functions. A population's back end may compile them."""

    def along_rows(self, function: Callable[..., Any], *tensors: Any) -> Any:
        """For a function of `[rows, weights]` and `[rows, 1]` that treats each weight alone, or sums over them."""
        return function(*tensors)

    def across_members(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a function that treats each row of its tensors alone, and gives a tensor or nothing."""
        return function(*arguments)


PLAIN = Kernels()


class Stack(NamedTuple):
    """A bucket's matrices of one shape. Its tensors are views."""

    rule: Any
    x: Tensor
    """`[matrices, rows, columns]`: their part of the tensor that the direction is written to."""
    state: dict[str, Tensor]
    """`[matrices, ...]`: their part of the extra state."""


@dataclass
class Context:
    """What a rule may read beside its gradient and its state."""

    kernels: Kernels
    weights: Callable[[], Tensor]
    stacks: Sequence[Stack] = ()
    k: Any = None
    counts: Sequence[float] = ()
    """Each member's `k.count`, on the host."""
    stale: np.ndarray | None = None
    """`[members]`: whose preconditioners are due to be worked out again, if anyone's are."""


@dataclass(frozen=True)
class Rule:
    """State in, direction out. Parameters whose rules are of one class can share a bucket."""

    buffers: ClassVar[tuple[str, ...]] = ("momentum",)
    """The names of the state that has the weights' shape."""
    elementwise: ClassVar[bool] = False
    """Whether it treats each weight alone. It then works on a shard, and has a `last_direction`."""

    def extra_state(self) -> dict[str, tuple[int, ...]]:
        """One matrix's shape of each other tensor of state. All state starts at zero."""
        return {}

    def direction(self, u: Tensor, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        """Takes `k.scale * gradient` into the state, and writes the step before the rate and the decay to `u`.

        The two may be one tensor.
        """
        raise NotImplementedError

    def changes(self, context: Context) -> tuple[str, ...]:
        """The names of the extra state that `direction` is about to write to."""
        return tuple(self.extra_state())

    def follow(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        """Moves the buffers as `direction` does, where another rank works that out. It works on a shard."""
        state["momentum"].lerp_(gradient * context.k.scale, context.k.mix)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        """u of the last update, from any subset of the buffers' columns."""
        raise NotImplementedError


def look_ahead(ahead: Tensor, momentum: Tensor, gradient: Tensor, scale: Any, mix: Any) -> None:
    """Takes a gradient into the momentum, and writes the Nesterov momentum to `ahead`."""
    momentum.lerp_(torch.mul(gradient, scale, out=ahead), mix)
    torch.lerp(momentum, ahead, mix, out=ahead)
